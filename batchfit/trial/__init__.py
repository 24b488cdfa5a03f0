"""Run a workload at one size: watch it, cap it, stop it, and say how it ended."""
