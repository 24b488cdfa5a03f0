"""A workload's whole run as a program."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import torch

from batchfit.devices.backends import BACKENDS
from batchfit.devices.kinds import kind_of
from batchfit.programs.command import ACCUMULATION, SIZE, Command
from batchfit.programs.python_call import command_calling
from batchfit.runners.sent_workload import SentWorkload
from batchfit.runners.worker_group import GroupMember, WorkerGroup
from batchfit.trial.workload import RealRun, SampleRanges

CAN_START_RANKS = sys.platform == "linux"  # they are forks, which are not safe elsewhere once torch is imported


@contextlib.contextmanager
def command_for(sent: SentWorkload, least_steps: int, ranges: SampleRanges | None = None) -> Iterator[Command]:
    handles = (sent.handle,) if isinstance(sent.handle, int) else ()
    with tempfile.TemporaryDirectory(prefix="bf-") as folder:
        yield command_calling(partial(_run, sent, least_steps, ranges), (SIZE, ACCUMULATION), folder, handles)


def _run(sent: SentWorkload, least_steps: int, ranges: SampleRanges | None, size: str, accumulation: str) -> None:
    tracer = sys.gettrace()
    sys.settrace(None)  # it would only slow the imports
    member = _become_rank(sent) if sent.world_size > 1 else None
    device = torch.device(sent.rank_devices[member.rank] if member else sent.device_name)
    sent.take_callers_settings()
    if member:
        if kind_of(device).is_numbered:
            getattr(torch, device.type).set_device(device)
        WorkerGroup(member, device, BACKENDS[device.type].distributed_backend)
    with sent.loaded(device) as workload:
        sys.settrace(tracer)
        workload.run_whole(RealRun(int(size), int(accumulation), device, least_steps, sent.world_size, ranges))


def _become_rank(sent: SentWorkload) -> GroupMember:
    """Returns in a fork for each device. This process stays behind as their launcher, and ends as they do."""
    count = len(sent.rank_devices)
    meeting_point = os.path.join(tempfile.mkdtemp(), "group")  # in the trial's scratch copy
    os.environ["LOCAL_WORLD_SIZE"] = str(count)
    ranks = set()
    for rank in range(count):
        if (pid := os.fork()) == 0:
            return GroupMember(rank, count, meeting_point, 0, sent.backend)
        ranks.add(pid)
    while ranks:
        pid, status = os.wait()
        if pid in ranks and (code := os.waitstatus_to_exitcode(status)):
            sys.exit(code if code > 0 else 128 - code)  # as a shell reports a signal
        ranks.discard(pid)
    sys.exit(0)
