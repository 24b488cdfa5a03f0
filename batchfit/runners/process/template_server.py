"""The template's own side: import, fork on request, and report how each fork ended."""

import contextlib
import importlib
import os
import select
import socket
import sys
import traceback
from typing import NoReturn

from batchfit._compat import DYNAMO
from batchfit.core.collecting import importing
from batchfit.protection import guard
from batchfit.runners.process import child
from batchfit.runners.process.template import NUMBER

_REAP_SECONDS = 0.01  # every worker's end waits for it


def main(files: list[int]) -> NoReturn:
    server = socket.socket(fileno=files[0])
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a library that looks for CUDA must not start the driver
    guard.install_patches()  # before libraries make their own names for the functions
    statuses: dict[int, int] = {}
    can_fork = _import([DYNAMO, "batchfit.runners.worker"])
    while True:
        if select.select([server], [], [], _REAP_SECONDS if statuses else None)[0]:
            names, descriptors, _, _ = socket.recv_fds(server, 1 << 17, 16)
            if not names:
                os._exit(0)
            status, *streams = descriptors
            can_fork = can_fork and _import(names.decode().split())
            if can_fork and (pid := os.fork()) == 0:
                for descriptor in (server.detach(), *statuses.values()):
                    os.close(descriptor)
                _become_child(status, streams)
            if can_fork:
                statuses[pid] = status
            for descriptor in streams if can_fork else descriptors:
                os.close(descriptor)
        for pid in list(statuses):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                with contextlib.suppress(BrokenPipeError), open(statuses.pop(pid), "wb") as pipe:
                    pipe.write(NUMBER.pack(os.waitstatus_to_exitcode(ended[1])))


def _import(names: list[str]) -> bool:
    """Whether forks can still use a GPU afterwards."""
    if not (missing := [name for name in names if name not in sys.modules]):
        return True
    with importing():
        for name in missing:
            with contextlib.suppress(Exception):  # the worker will report it, if it matters
                importlib.import_module(name)
    from batchfit._compat.cuda import forked_after_init

    if (pid := os.fork()) == 0:
        os._exit(forked_after_init())
    return os.waitpid(pid, 0)[1] == 0


def _become_child(status: int, descriptors: list[int]) -> NoReturn:
    import numpy
    import torch

    try:
        os.setsid()
        with open(status, "wb") as pipe:
            pipe.write(NUMBER.pack(os.getpid()))
        for stream, descriptor in enumerate(descriptors[:3]):
            os.dup2(descriptor, stream)
            os.close(descriptor)
        # Forks would otherwise all draw the same numbers.
        numpy.random.seed()
        torch.default_generator.seed()
        child.main([*descriptors[3:]])
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
