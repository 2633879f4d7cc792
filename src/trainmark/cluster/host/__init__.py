"""Facts and counters of the host that this process runs on."""
