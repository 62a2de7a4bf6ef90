"""The CPU cores and the memory that this process may use within its cgroup's limits. Does not import torch."""

import math
import os
from pathlib import Path

import psutil

_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


def get_usable_cpu_count(cgroup_directory: Path = _CGROUP_DIRECTORY) -> int:
    """Return the CPU count, capped at the `cpu.max` quota rounded up. More threads would only spin on each other."""
    cpu_max = _read_cgroup_limit(cgroup_directory / "cpu.max")  # The quota and its period.
    cpu_count = os.cpu_count() or 1
    return min(cpu_count, math.ceil(cpu_max[0] / cpu_max[1])) if cpu_max else cpu_count


def get_free_host_memory_bytes(cgroup_directory: Path = _CGROUP_DIRECTORY) -> int:
    """Return the host's available memory, capped at `memory.max` minus the RSS of this process."""
    memory_max = _read_cgroup_limit(cgroup_directory / "memory.max")
    remaining_bytes = [limit - psutil.Process().memory_info().rss for limit in memory_max]
    return int(min([psutil.virtual_memory().available, *remaining_bytes]))


def _read_cgroup_limit(path: Path) -> list[int]:
    """Return the integers in the cgroup file `path`, or an empty list if it is missing or sets no limit."""
    fields = path.read_text().split() if path.exists() else []
    return [] if "max" in fields else [int(field) for field in fields]
