"""`collectives`: the time and bandwidth of each collective, over a sweep of message sizes."""
