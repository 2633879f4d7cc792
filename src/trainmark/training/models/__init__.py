"""The models that the benchmarks train."""
