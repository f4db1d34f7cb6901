"""The per-machine cache directory and its keys. Every entry can be rebuilt."""

import os
from pathlib import Path

from sista_edge.runtime.system.hashing import compute_sha256

CACHE_VARIABLE = "SISTA_EDGE_CACHE"


def get_cache_directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    # Not Path.expanduser, which raises for a container user with no home directory.
    return Path(os.path.expanduser(os.environ.get(CACHE_VARIABLE) or f"{base}/sista-edge"))  # noqa: PTH111


def compute_cache_key(*parts: object) -> str:
    """Return 16 hexadecimal digits that depend on the `repr` of `parts`."""
    return compute_sha256(repr(parts).encode())[:16]
