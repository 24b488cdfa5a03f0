"""A workload builds a loader and runs steps. One input kind a file."""
