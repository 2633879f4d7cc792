"""`trainmark profile`: where the time of a user's own job goes."""
