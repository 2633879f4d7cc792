"""Compare a run with a baseline: the change of each metric, its noise, and what makes it unfair."""
