"""The built-in benchmarks. Each is a folder with its declaration, metrics, measuring code and view."""
