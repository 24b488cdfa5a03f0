"""Child processes. No torch."""
