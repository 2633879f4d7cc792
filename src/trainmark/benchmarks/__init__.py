"""The built-in benchmarks. Each is a folder with its declaration, settings, metrics, measuring code and view."""
