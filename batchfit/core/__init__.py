"""Records, settings, errors and their stored form. No torch."""
