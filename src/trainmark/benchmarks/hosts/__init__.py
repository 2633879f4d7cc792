"""`hosts`: the counters of each host and its GPUs, which are sampled beside every benchmark."""
