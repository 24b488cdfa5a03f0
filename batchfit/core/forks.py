"""Work in forks of this process. They run plain Python, and take no lock that another thread may hold."""

import contextlib
import os
import pickle
import signal
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import IO, Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def results_in_order(function: Callable[[T], R], items: Sequence[T], processes: int) -> Generator[R, None, None]:
    """As ``map``, with this process and its forks taking turns. Closing it ends the forks.

    What a fork does not deliver is computed here, so the results do not depend on how many there are.
    """
    with contextlib.ExitStack() as exits:
        forks: dict[int, Fork] = {}
        with contextlib.suppress(OSError, RuntimeError):  # Python 3.12 can refuse to fork as it exits
            for turn in range(1, min(processes, len(items))):
                forks[turn] = exits.enter_context(contextlib.closing(Fork(map(function, items[turn::processes]))))
        for index, item in enumerate(items):
            try:
                result = forks[index % processes].receive()
            except (KeyError, EOFError, pickle.UnpicklingError):
                result = function(item)
            yield result


class Fork:
    """Goes through ``results``, and sends each one back."""

    def __init__(self, results: Iterable[object]) -> None:
        reading, writing = os.pipe()
        with contextlib.ExitStack() as unless_forked, open(writing, "wb") as theirs, warnings.catch_warnings():
            self._pipe = unless_forked.enter_context(open(reading, "rb"))
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads
            self._pid = os.fork()
            if self._pid == 0:
                self._send(results, theirs)
            unless_forked.pop_all()

    def receive(self) -> Any:
        """Raises ``EOFError`` if it has ended."""
        return pickle.load(self._pipe)

    def close(self) -> None:
        self._pipe.close()
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # a program may reap its children itself
            if os.waitpid(self._pid, os.WNOHANG)[0] == 0:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)

    def _send(self, results: Iterable[object], pipe: IO[bytes]) -> None:
        try:
            self._pipe.close()  # so that it ends at its next result if its parent is killed
            for result in results:
                pickle.dump(result, pipe)
                pipe.flush()
        finally:
            os._exit(0)
