"""Trials through a real Lightning Trainer, of either package: ``lightning`` or ``pytorch_lightning``."""
