"""What runs in the program's own interpreter, in a trial."""
