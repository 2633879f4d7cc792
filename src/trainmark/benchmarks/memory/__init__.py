"""`memory`: each rank's peak memory while it trains, and how much the peaks differ."""
