"""Settings, units, results and errors. Nothing here imports torch."""
