"""Atomic writes of files and directories, which survive a killed process or a full disk."""

import ctypes
import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sista_edge.errors import SistaError

TEMPORARY_PATTERN = re.compile(r"\.(?P<stem>.+)\.partial-[0-9a-f]{8}", re.DOTALL)
MAX_STEM_LENGTH = 40
LOCK_GRACE_SECONDS = 10  # between the creation of a temporary path and its locking
AT_FDCWD = -100  # from Linux's fcntl.h
RENAME_EXCHANGE = 2  # from Linux's fs.h


@contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def lock_path(path: Path, *, blocking: bool = False) -> Iterator[None]:
    """Hold an exclusive `flock` on `path`. Unless `blocking`, raise SistaError if it is already held."""
    with _open_descriptor(path) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SistaError(f"Another run is still using {path}. Wait for it, or stop it.") from None
        except OSError:  # some network file systems do not support flock
            pass
        yield


def _get_hidden_sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name[:MAX_STEM_LENGTH]}.{suffix}-{secrets.token_hex(4)}")


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _create_temporary(path: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a locked sibling of `path`. Remove the unlocked ones that killed processes left."""
    temporary = _get_hidden_sibling(path, "partial")
    for sibling in path.parent.iterdir():
        match = TEMPORARY_PATTERN.fullmatch(sibling.name)
        if match and match["stem"] == path.name[:MAX_STEM_LENGTH]:
            with suppress(OSError), _open_descriptor(sibling) as descriptor:
                if time.time() - sibling.stat().st_mtime > LOCK_GRACE_SECONDS:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove_path(sibling)
    try:
        create(temporary)
        with lock_path(temporary):
            yield temporary
    finally:
        _remove_path(temporary)


def _sync_path(path: Path) -> None:
    """Flush `path` to disk. Otherwise a power loss can persist a rename without the data."""
    with _open_descriptor(path) as descriptor:
        os.fsync(descriptor)


def commit_file(temporary: Path, file: Path) -> None:
    _sync_path(temporary)
    temporary.replace(file)


@contextmanager
def replace_atomically(file: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `file` if the block succeeds."""
    with _create_temporary(file, Path.touch) as temporary:
        try:
            yield temporary
        except OSError as error:
            error.filename = error.filename or str(file)  # ENOSPC has no file name
            raise
        commit_file(temporary, file)


def write_durably(file: Path, content: bytes) -> None:
    with replace_atomically(file) as temporary:
        temporary.write_bytes(content)


@contextmanager
def stage_directory(directory: Path, *, before_replacing: Callable[[], None] | None = None) -> Iterator[Path]:
    """Yield an empty temporary directory, and rename it to `directory` if the block succeeds.

    A non-empty `directory` is replaced only if `before_replacing` is given and does not raise.
    """
    directory = directory.resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    with _create_temporary(directory, Path.mkdir) as temporary:
        yield temporary
        with suppress(OSError):  # not every file system can flush a directory
            _sync_path(temporary)
        if not (before_replacing and directory.exists()):
            try:
                temporary.rename(directory)
                return
            except OSError:
                if not before_replacing:
                    check_new_path(directory)  # another process may have created it
                if not (before_replacing and directory.exists()):
                    raise
        before_replacing()
        _exchange_directories(temporary, directory)


def _exchange_directories(new: Path, directory: Path) -> None:
    """Replace `directory` with `new`: atomically if the file system supports it, else by two renames."""
    if ctypes.CDLL(None).renameat2(AT_FDCWD, bytes(new), AT_FDCWD, bytes(directory), RENAME_EXCHANGE) == 0:
        return
    old = _get_hidden_sibling(directory, "old")
    try:
        directory.rename(old)
        new.rename(directory)
    finally:
        if old.exists() and not directory.exists():
            old.rename(directory)
        _remove_path(old)


def find_existing_parent(path: Path) -> Path:
    return next(parent for parent in path.absolute().parents if os.access(parent, os.F_OK))


def is_writable(path: Path) -> bool:
    parent = find_existing_parent(path)
    return parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)


def check_writable(path: Path, option: str = "out") -> None:
    """Raise SistaError if `path`, the value of the API parameter `option`, cannot be created."""
    if not is_writable(path):
        reason = f"{find_existing_parent(path)} is not a writable directory"
        raise SistaError(f"Cannot write {path}: {reason}. Choose another `{option}`.")


def check_new_path(path: Path) -> None:
    if path.exists():
        raise SistaError(f"{path} already exists. Choose another `out`.")
    check_writable(path)


def check_replaceable(path: Path, *, force: bool, option: str = "out") -> None:
    if not force and path.exists():
        raise SistaError(f"{path} already exists. Choose another `{option}`, or set `force` to replace it.")
    check_writable(path, option)


def check_file_replaceable(path: Path, *, force: bool, option: str = "out") -> None:
    if path.is_dir():
        raise SistaError(f"{path} is a directory. Choose another `{option}`.")
    check_replaceable(path, force=force, option=option)
