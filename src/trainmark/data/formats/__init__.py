"""Formats: from samples to bytes and back."""
