"""What would make a larger batch fit."""
