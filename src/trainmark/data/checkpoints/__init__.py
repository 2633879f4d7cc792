"""Writing checkpoints to a store, and reading them back."""
