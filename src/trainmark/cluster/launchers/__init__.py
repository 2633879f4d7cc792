"""Run under torchrun, Slurm or MPI, which start one process for each rank."""
