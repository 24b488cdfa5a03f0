"""Send live objects to another process."""
