"""Turn records into words."""
