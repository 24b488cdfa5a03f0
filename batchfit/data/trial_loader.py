"""A trial's batches, in the shape of a loader, for trainers that run the loop themselves."""

from collections.abc import Callable, Iterator

from batchfit.data import loaders


class TrialLoader:
    """Stands where the user's loader would, and answers for it. Its length is the real one where that is enough."""

    def __init__(self, batches: Callable[[], Iterator[object]], loader: loaders.Loader, least_length: int) -> None:
        self._batches = batches
        self._loader = loader
        self._length = max(loaders.length_of(loader) or 0, least_length)

    def __iter__(self) -> Iterator[object]:
        return self._batches()

    def __len__(self) -> int:
        return self._length

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self._loader, name)
