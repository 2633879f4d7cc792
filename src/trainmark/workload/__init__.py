"""Storage workloads in DLIO's keys: their schema, how they are read, and the sizes that they imply."""
