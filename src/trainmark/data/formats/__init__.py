"""Formats encode samples as bytes, and decode them again."""
