"""What a worker process does: import, open the device, then run trials."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from batchfit.devices import open_device
from batchfit.devices.base import DeviceSpec
from batchfit.failures import classify
from batchfit.isolation import torch_state
from batchfit.isolation.child import Link, importing
from batchfit.isolation.modules import adopt_callers_code
from batchfit.isolation.parcel import Address, OpenParcel
from batchfit.isolation.ranks import Group, Seat
from batchfit.job import Job
from batchfit.meter import Meter
from batchfit.settings import Settings
from batchfit.trial import Bench
from batchfit.workloads.base import Survey, Workload


@dataclass(frozen=True)
class Preload:
    """Sent at once. Nothing in it touches the device, so a spare worker can wait at no cost to the search."""

    address: Address
    torch_state: dict[str, Any]


@dataclass(frozen=True)
class Open:
    device: DeviceSpec
    settings: Settings
    seat: Seat | None
    survey: Survey | None  # None asks this worker to make it


def serve(link: Link) -> None:
    with importing():
        import torch._dynamo  # noqa: F401  Every optimizer imports it, and that takes seconds.

        preload: Preload = link.receive()
        _prepare(link, preload)
    request: Open = link.receive()
    bench = _open(link, preload, request)
    while bench:
        job: Job = link.receive()
        if not job.validation:
            bench.device.prefer_repeatable()
        link.send("done", bench.run_trial(job))
    link.receive()  # wait for the parent to end this process


def _prepare(link: Link, preload: Preload) -> None:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    # Workers share the user's compile cache; all other temporary files go with the worker.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_dir()
    os.environ["TMPDIR"] = tempfile.tempdir = link.scratch
    adopt_callers_code(preload.address.module_files)
    for name in preload.address.module_files:
        with contextlib.suppress(Exception):  # loading the parcel will report it, if it matters
            importlib.import_module(name)


def _open(link: Link, preload: Preload, request: Open) -> Bench | None:
    try:
        device = open_device(request.device)
        torch_state.apply(preload.torch_state)
        group = Group(request.seat, device) if request.seat else None
        try:
            parcel = OpenParcel(preload.address, device.torch_device)
            workload: Workload = parcel.load()
        except Exception as error:
            if not classify(error, on_cpu=False).is_fatal:
                raise
            link.send("unreadable", f"{type(error).__name__}: {error}")
            return None
        link.send("beat", (None, False))
        survey = request.survey or workload.survey(request.settings, device.torch_device)
        del workload
        gc.collect()
        gc.freeze()  # the data stays, and collecting after each trial need not walk it
        device.set_baseline()
    except (Exception, SystemExit) as error:
        link.send("failed", classify(error, on_cpu=request.device.kind == "cpu"))
        return None

    @contextlib.contextmanager
    def borrow() -> Iterator[Workload]:
        yield parcel.load()

    def heartbeat(meter: Meter, compiling: bool) -> None:
        link.send("beat", (meter.cap_bytes, compiling))

    link.send("done", (None if request.survey else survey, group.warnings if group else []))
    if group is None:
        return Bench(device, survey, borrow, heartbeat)
    return Bench(device, survey, borrow, heartbeat, group.size, group.any_rank)
