"""What a worker may use."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

MEMORY_SHARE = 0.8  # of the host's free memory: a worker's limit unless one is given


@dataclass(frozen=True)
class Limits:
    timeout_s: float = 300  # for each step
    memory_bytes: int | None = None  # on the host


def free_host_memory() -> int:
    """Inside a container, no more than the container's limit."""
    free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    with contextlib.suppress(OSError):
        if found := re.search(r"^MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE):
            free = 1024 * int(found[1])
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", name).read_text()))
    return free
