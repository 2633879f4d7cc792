"""`gradient-sync`: how long gradients take to synchronise, and how much of that a step waits for."""
