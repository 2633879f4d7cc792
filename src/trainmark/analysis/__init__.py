"""Statistics, formulas and verdicts that several benchmarks share, as pure functions."""
