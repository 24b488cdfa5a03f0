"""Whole training scripts drawn from a seed, each sized by batchfit and judged by running it to its end.

    python -m benchmarks drawn_scripts --seeds 0 20 --jobs 2
    python -m benchmarks.drawn.script 7 > train.py

The first keeps each script in OUT/drawn_scripts/SEED.py. A script's docstring gives its traits and its memory.
The GPU is always the emulated one. Trials start as forks that have imported torch and the frameworks, unless
``--cold-starts`` is given, so a search's seconds leave out what a user's trials spend on imports.
"""
