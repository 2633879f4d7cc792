"""The version of trainmark."""

VERSION = "0.1.0"
