"""`io`: whether the storage keeps up with a workload's data loading and checkpoints."""
