"""Size a workload for a GPU that is not there."""
