"""Write checkpoints to a store, and read them back."""
