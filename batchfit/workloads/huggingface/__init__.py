"""Trials through a copy of the user's ``transformers.Trainer``."""
