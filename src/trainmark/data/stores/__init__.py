"""Stores hold the files of data sets and checkpoints."""
