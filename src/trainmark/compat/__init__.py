"""Compatibility with other tools' commands and files. Their names and quirks stay in this package."""
