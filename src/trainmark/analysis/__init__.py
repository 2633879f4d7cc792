"""Statistics, verdicts, the score and diagnosis, as pure functions."""
