"""`trainmark.Trainer`, which trains a user's model through lost and unequal ranks."""
