"""What the Tuner says about a loader."""

IGNORED_SIZE = (
    "The loader does not follow the batch size attribute when its *_dataloader hook is called, so the size found may "
    "have no effect on the batches. Build the loader in that hook, from the attribute."
)
