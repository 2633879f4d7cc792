"""`links`: bandwidth and latency between every pair of hosts, or of ranks if there is one host."""
