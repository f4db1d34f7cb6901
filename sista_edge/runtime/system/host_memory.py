"""Available memory, peak usage and allocator settings of this process on Linux. Torch-free."""

import ctypes
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STATUS = Path("/proc/self/status")
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# By controller, for cgroup v2 and v1: the limit file, and memory.stat's key for unreclaimable usage.
CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
M_MMAP_THRESHOLD = -3
MAX_RETAINED_BYTES = 100_000_000  # per block; larger ones fragment the heap by 1 GB at 1024×1024
_libc = ctypes.CDLL(None)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make glibc reuse freed blocks, not `mmap` each large tensor. Process-wide, so for the CLI only."""
    _libc.mallopt(M_MMAP_THRESHOLD, MAX_RETAINED_BYTES)
    _libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # mallopt disables glibc's dynamic thresholds, so set the maximum values that they would reach.
        _libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        _libc.mallopt(M_TRIM_THRESHOLD, 2**26)
        _libc.malloc_trim(0)


def get_peak_bytes() -> int:
    return 1024 * _read_field(STATUS, "VmHWM")


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _read_field(file: Path, name: str) -> int:
    return int(re.findall(rf"^{name}:?\s+(\d+)", file.read_text(), re.MULTILINE)[0])


def get_free_bytes() -> int:
    """Return the bytes that this process can allocate, within the limits of its cgroups."""
    _libc.malloc_trim(0)
    return min([1024 * _read_field(Path("/proc/meminfo"), "MemAvailable"), *_iter_cgroup_headroom()])


def get_address_space_headroom() -> int:
    """Return the unused bytes under RLIMIT_AS, or `sys.maxsize` if it is not set."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit - 1024 * _read_field(STATUS, "VmSize")


def _iter_cgroup_headroom() -> Iterator[int]:
    """Yield the unused bytes under the memory limit of each cgroup of this process and its ancestors."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_file, usage_key = CGROUP_FILES[controller]
        group_path = Path(group.lstrip("/"))
        for directory in (CGROUP_ROOT / controller / path for path in (group_path, *group_path.parents)):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limit = int((directory / limit_file).read_text())
                yield limit - _read_field(directory / "memory.stat", usage_key)
