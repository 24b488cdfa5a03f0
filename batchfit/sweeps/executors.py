"""Where checks run: side by side on this machine's GPUs, or on a Ray cluster. Each gets a new process."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from batchfit.errors import CannotSendError
from batchfit.extras import require
from batchfit.isolation.call import IsolatedCall
from batchfit.isolation.modules import CodePickler, ModuleFiles, adopt_callers_code


class Executor(Protocol):
    width: int

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """``function(*arguments, device)``. Up to ``width`` threads may call at once."""

    def cancel(self) -> None: ...

    def close(self) -> None: ...


class LocalExecutor:
    def __init__(self, devices: list[str | None]) -> None:
        self.width = len(devices)
        self._cancelled = threading.Event()
        self._idle: queue.SimpleQueue[tuple[str | None, IsolatedCall]] = queue.SimpleQueue()
        for device in devices:
            self._prepare(device)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        device, call = self._idle.get()
        following = self._start()  # it imports while this one works
        try:
            with contextlib.closing(call):
                return call.run(function, *arguments, device)
        finally:
            self._idle.put((device, following))

    def cancel(self) -> None:
        self._cancelled.set()

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get()[1].close()

    def _prepare(self, device: str | None) -> None:
        self._idle.put((device, self._start()))

    def _start(self) -> IsolatedCall:
        return IsolatedCall(quiet=True, preload=["batchfit.finder"], cancelled=self._cancelled)


class RayExecutor:
    def __init__(self, address: str | None) -> None:
        self._ray = ray = require("ray", "ray")
        self._owns_session = not ray.is_initialized()
        if self._owns_session:
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            ray.init(address, include_dashboard=False, log_to_driver=False)
        gpus = int(ray.cluster_resources().get("GPU", 0))
        self.width = gpus or sum(node["Alive"] for node in ray.nodes())
        # On CPUs, a check takes a whole node, since it measures that node's memory.
        cpus = min(node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"])
        self._task = ray.remote(num_gpus=1 if gpus else 0, num_cpus=1 if gpus else cpus)(_call_on_node)
        self._cancelled = threading.Event()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        stream = io.BytesIO()
        pickler = CodePickler(stream)
        try:
            pickler.dump((function, arguments))
        except Exception as error:
            raise CannotSendError(f"The factory cannot be sent to the cluster ({error}).") from None
        task = self._task.remote(list(map(os.path.abspath, sys.path)), pickler.module_files, stream.getvalue())
        while not self._ray.wait([task], timeout=0.2)[0]:
            if self._cancelled.is_set():
                self._ray.cancel(task, force=True)
                raise KeyboardInterrupt
        try:
            return self._ray.get(task)
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def cancel(self) -> None:
        self._cancelled.set()

    def close(self) -> None:
        if self._owns_session:
            self._ray.shutdown()


def _call_on_node(paths: list[str], module_files: ModuleFiles, pickled: bytes) -> Any:
    sys.path += [path for path in paths if path not in sys.path]
    with contextlib.closing(IsolatedCall(quiet=True)) as call:
        return call.run(_unpack_and_call, module_files, pickled)


def _unpack_and_call(module_files: ModuleFiles, pickled: bytes) -> Any:
    adopt_callers_code(module_files)
    function, arguments = pickle.loads(pickled)
    return function(*arguments, None)  # Ray shows the task only its own GPU
