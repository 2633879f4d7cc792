"""Stores: where a data set's files are."""
