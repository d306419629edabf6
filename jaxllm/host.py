"""The memory and the cores that this process may use. In a container, they are fewer than the machine's."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The files with a group's limit and its use, and the lines of memory.stat with what the kernel would reclaim.
MEMORY_FILES = [
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
]


def host_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_memory() -> int:
    return min([psutil.virtual_memory().available, *(max(limit - used, 0) for limit, used in _memory_limits())])


def cores() -> int:
    """Threads beyond a container's quota of processor time would be throttled, and the others would wait for them."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                quota, period = map(int, " ".join((group / file).read_text() for file in files).split())
                count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit over this process, with how much of it is in use."""
    for group in _groups("memory"):
        for limit_file, used_file, reclaimable in MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                limit = int((group / limit_file).read_text())
                counters = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                cached = sum(int(counters.get(name, 0)) for name in reclaimable)
                yield limit, int((group / used_file).read_text()) - cached


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in either version of the interface."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUPS / controller if controllers else CGROUPS
            own = Path(name.lstrip("/"))
            yield from (root / group for group in (own, *own.parents))
