"""Loaders decide which threads or processes read a rank's samples, and how far they prefetch."""
