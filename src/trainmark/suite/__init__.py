"""The Python entry: resolve the settings, run, judge and save."""
