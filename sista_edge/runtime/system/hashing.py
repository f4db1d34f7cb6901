"""SHA-256 of buffers and files."""

import hashlib
from collections.abc import Buffer
from pathlib import Path


def compute_sha256(source: Buffer | Path) -> str:
    """Return the hexadecimal digest of `source`. A file is streamed, not loaded into memory."""
    if isinstance(source, Path):
        with source.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    return hashlib.sha256(source).hexdigest()
