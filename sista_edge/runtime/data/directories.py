"""Searching directories for the user's images."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import StrEnum
from functools import partial
from itertools import chain, islice
from pathlib import Path

from sista_edge.errors import SistaError
from sista_edge.runtime.bundle.storage import is_bundle_image
from sista_edge.runtime.data.file_formats import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES, VIDEO_SUFFIXES
from sista_edge.runtime.report.files import is_preview_file

SYSTEM_ENTRY_PATTERN = re.compile(
    r"""
    \..* | __MACOSX.* | Network\ Trash\ Folder | Temporary\ Items | lost\+found  # Unix and macOS
    | \$RECYCLE\.BIN | RECYCLE[RD] | System\ Volume\ Information  # Windows
    | AlbumArt(Small|_\{.*)\.jpg  # Windows Media Player
    | @eaDir | @tmp | @sharebin | \#(Syno)?recycle | [\#~]snapshot | SYNO[A-Z]+[_:]THUMB_.*  # Synology
    | @__thumb | @Recycle | @Recently-Snapshot | @Transcode  # QNAP
    | THMBNL  # Sony cameras
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


class SkipReason(StrEnum):
    """Why a file was not read, although it holds images or frames."""

    VIDEO = "video"
    UNSUPPORTED_FORMAT = "unsupported_format"
    NO_CLASS = "no_class"
    SYSTEM_FILE = "system_file"


type SkipCounts = Counter[SkipReason]
type DirectoryWalker = Callable[[Path], Iterator[Path]]
type EntryVisitor = Callable[[Path, list[tuple[str, bool]], DirectoryWalker], Iterator[Path]]
"""Takes a directory, its `list_visible_entries` and the function that walks a subdirectory."""

SKIP_DESCRIPTIONS = {
    SkipReason.VIDEO: "videos, which predict reads only by name or pattern",
    SkipReason.UNSUPPORTED_FORMAT: "images in an unsupported format, such as camera raw",
    SkipReason.NO_CLASS: "images outside the class directories",
    SkipReason.SYSTEM_FILE: "thumbnails and other system files among the sources",
}


def describe_skipped_files(skipped: dict[SkipReason, int]) -> list[str]:
    """Return one sentence for each reason in `skipped`."""
    return [f"Skipped {SKIP_DESCRIPTIONS[reason]}: {count}." for reason, count in skipped.items()]


def find_images(
    sources: Iterable[Path], excluded: Iterable[Path] = (), skipped: SkipCounts | None = None
) -> Iterator[Path]:
    """Yield each file in `sources`, whatever its name, and the images under each directory in sorted order.

    The `excluded` directories are not searched. `skipped` counts the videos and unsupported images in the others.
    """

    def visit_in_order(directory: Path, entries: list[tuple[str, bool]], walk: DirectoryWalker) -> Iterator[Path]:
        for name, is_subdirectory in entries:
            path = directory / name
            if is_subdirectory:
                yield from walk(path)
            elif is_user_image(path, skipped):
                yield path

    for source in sources:
        if is_directory(source):
            yield from walk_directory(source, visit_in_order, frozenset(path.resolve() for path in excluded))
        else:
            yield source


def require_images(source: Path, skipped: SkipCounts | None = None) -> Iterator[Path]:
    """Return `find_images` of `source`, or raise `SistaError` if it yields nothing."""
    skipped = Counter() if skipped is None else skipped
    paths = find_images([source], skipped=skipped)
    first_path = next(paths, None)
    if first_path is None:
        message = f"{source} holds no images. Name an image, or a directory of them."
        raise SistaError(" ".join([message, *describe_skipped_files(skipped)]))
    return chain([first_path], paths)


def is_user_image(path: Path, skipped: SkipCounts | None = None) -> bool:
    """Whether a search includes `path`. A video or an unsupported image increments `skipped`."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return not (is_bundle_image(path) or is_preview_file(path))
    if skipped is not None and suffix in VIDEO_SUFFIXES:
        skipped[SkipReason.VIDEO] += 1
    elif skipped is not None and suffix in UNSUPPORTED_IMAGE_SUFFIXES:
        skipped[SkipReason.UNSUPPORTED_FORMAT] += 1
    return False


def is_system_entry(name: str) -> bool:
    """Whether `name` is hidden, or is a thumbnail, recycle bin or snapshot of an operating system or NAS."""
    return SYSTEM_ENTRY_PATTERN.fullmatch(name) is not None


def list_visible_entries(directory: Path) -> list[tuple[str, bool]]:
    """Return each name that is not a system entry, in sorted order, with whether it is a directory."""
    with os.scandir(directory) as entries:
        return sorted(
            (entry.name, is_directory(entry.path) if entry.is_symlink() else entry.is_dir())
            for entry in entries
            if not is_system_entry(entry.name)
        )


def is_directory(path: str | Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  (Path.is_dir raises for a name that cannot be looked up)


def walk_directory(
    directory: Path, visit_entries: EntryVisitor, excluded: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Yield what `visit_entries` yields for `directory`, unless it resolves to one of `excluded`."""
    resolved = directory.resolve()
    if resolved in excluded:
        return
    try:
        entries = list_visible_entries(directory)
    except OSError:
        yield directory  # so that decoding it reports the cause
        return
    # With its ancestors excluded, a symbolic link cannot cause a cycle.
    walk_subdirectory = partial(walk_directory, visit_entries=visit_entries, excluded=excluded | {resolved})
    yield from visit_entries(directory, entries, walk_subdirectory)


def list_images(sources: Sequence[Path], max_count: int, hint: str, skipped: SkipCounts | None = None) -> list[Path]:
    """Return the distinct `require_images` of `sources` in order. Over `max_count`, raise `SistaError` with `hint`."""
    paths: dict[Path, None] = {}
    for source in sources:
        paths |= dict.fromkeys(islice(require_images(source, skipped), max_count + 1))
        if len(paths) > max_count:
            raise SistaError(f"With {source} there are over {max_count:,} images. {hint}")
    return list(paths)
