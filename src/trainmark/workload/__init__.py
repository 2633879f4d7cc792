"""A storage workload in DLIO's keys: reading it, and the arithmetic that follows from it."""
