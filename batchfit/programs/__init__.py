"""Size a program that knows nothing of batchfit, by running it. ``inside`` is what is loaded into it."""
