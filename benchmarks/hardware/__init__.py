"""A check of the promise on one GPU, in a few minutes."""
