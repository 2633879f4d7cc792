"""One module for each benchmark: a function for the ranks, and a driver that yields metrics."""
