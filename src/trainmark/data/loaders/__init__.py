"""Loaders: who reads a rank's samples, and when."""
