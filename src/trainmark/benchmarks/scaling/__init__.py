"""`scaling`: throughput at each world size, against that of one rank alone."""
