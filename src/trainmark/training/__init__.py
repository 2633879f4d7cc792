"""Models, emulated compute and the trainer."""
