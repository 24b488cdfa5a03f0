"""A batch size for each range of lengths."""
