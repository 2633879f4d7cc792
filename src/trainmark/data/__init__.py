"""Data sets. A format knows bytes, a store knows where they are, a loader knows who reads them when."""
