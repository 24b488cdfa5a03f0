"""Keep trials from changing the user's files or reporting to their trackers. No torch."""
