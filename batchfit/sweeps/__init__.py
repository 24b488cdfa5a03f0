"""Check a sweep before it is launched."""
