"""How much memory the machine, and the cgroups that this process is in, have left; and its cores."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from batchfit.core.units import GIB, MIB

# (limit, usage, the names in memory.stat of the idle, the active and the mapped page cache)
_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file", "file_mapped"))
_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file", "total_mapped_file"),
)


def available_bytes(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    return min([_machine_room(), *_cgroup_room(membership, mount)])


def reserve_bytes() -> int:
    """What a search always leaves to the rest of the machine."""
    return min(max(128 * MIB, available_bytes() // 50), 2 * GIB)


def room_bytes() -> int:
    """What a run may still take: all that is available, less twice the reserve."""
    return available_bytes() - 2 * reserve_bytes()


def cores_for_forks() -> int:
    """This rank's share of them. Only on Linux is a fork safe."""
    if sys.platform != "linux":
        return 0
    return len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def resident_bytes() -> int:
    """Of this process, on a system without ``/proc``."""
    import psutil

    return int(psutil.Process().memory_info().rss)


def peak_resident_bytes() -> int:
    """Of this process, and at least what it holds now."""
    if sys.platform != "linux":
        return resident_bytes()
    import resource

    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _machine_room() -> int:
    if sys.platform == "linux":  # where a program's own environment need not have psutil
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        return 1024 * int(fields["MemAvailable:"])
    import psutil

    return int(psutil.virtual_memory().available)


def _cgroup_room(membership: Path, mount: Path) -> Iterator[int]:
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, (limit, usage, cache) = (mount / "memory", _V1) if controllers else (mount, _V2)
        relative = Path(group.lstrip("/"))
        # A parent's limit binds too, and inside a container only the root folder exists.
        for folder in (root / part for part in (relative, *relative.parents)):
            try:
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such controller here, or the limit is "max"
                continue
            idle, active, mapped = (int(stats.get(name, 0)) for name in cache)
            yield max(0, room + idle + max(0, active - mapped))  # mapped pages, such as libraries, would be read again
