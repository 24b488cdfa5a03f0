"""Which batch comes next, and when to stop. Pure functions of the recording so far; time is an argument."""
