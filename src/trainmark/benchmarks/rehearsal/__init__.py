"""`rehearsal`: a whole job with its data, checkpoints and failures, and the goodput that it reaches."""
