"""One backend a file. ``kinds`` needs no torch, so that a caller can know a device without opening it."""
