"""How much memory this process may still take."""

import sys
from pathlib import Path

import psutil

from trtbisect.core.errors import InputError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_NEGLIGIBLE = 1 << 24
# Rounding a tensor and comparing it take about this many more of its size.
_WORKING_COPIES = 3


def _container_room() -> list[int]:
    limits = (path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.is_file())
    return [int(text) - psutil.Process().memory_info().rss for text in limits if text.isdigit()]


def available_bytes() -> int:
    bounds = [psutil.virtual_memory().available, *_container_room()]
    if sys.platform == "linux":
        address_space, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            bounds.append(address_space - psutil.Process().memory_info().vms)
    return max(min(bounds), 0)


def stop_short_of_a_kill(tensor_bytes: int) -> None:
    """Linux grants memory that it lacks, and then kills the process without a word."""
    if tensor_bytes > _NEGLIGIBLE:
        free = psutil.virtual_memory().available + psutil.swap_memory().free
        if _WORKING_COPIES * tensor_bytes > min([free, *_container_room()]):
            raise MemoryError


def has_memory(needed: int) -> bool:
    return needed <= _NEGLIGIBLE or needed <= available_bytes()


def require_memory(needed: int, what: str, advice: str) -> None:
    if not has_memory(needed):
        raise InputError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, "
            f"and {available_bytes() / 1e9:.1f} GB is free. {advice}"
        )
