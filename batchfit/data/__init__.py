"""Batches, loaders, and the worst batch that the data can make."""
