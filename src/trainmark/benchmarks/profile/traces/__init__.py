"""The same account from traces of the PyTorch profiler."""
