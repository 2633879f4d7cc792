"""The `io` benchmark: generating a data set, and training on it with emulated compute."""
