"""The one path from a command to its result: plan, fit to the cluster, execute, and record."""
