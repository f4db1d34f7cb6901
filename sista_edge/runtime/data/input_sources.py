"""Expanding a user's files, directories, patterns, videos, PIL images and arrays into image sources."""

import glob
import hashlib
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sista_edge.errors import SistaError, UsageError
from sista_edge.options import PathLike
from sista_edge.runtime.data import directories
from sista_edge.runtime.data.decoding import Frame, ImageSource, copy_frame
from sista_edge.runtime.data.directories import SkipCounts, SkipReason, find_images, is_directory, is_system_entry
from sista_edge.runtime.data.names import PathMatcher, normalize_name
from sista_edge.runtime.data.video.source import Video

type Source = PathLike | Image.Image | NDArray[Any]
type Sources = Source | Iterable[Source]

WILDCARD_PATTERN = re.compile(r"[*?[]")
COLLAPSED_URL_PATTERN = re.compile(r"^([a-zA-Z]{2,}):/(?!/)")  # Path turns :// into :/


def iterate_sources(sources: Sources) -> Iterator[str | Frame]:
    """Yield each path as a string, and each image in memory as a frame named by its index. A 4-D array is a batch."""
    is_single = isinstance(sources, str | os.PathLike | Image.Image) or getattr(sources, "ndim", 4) != 4
    iterable: Any = [sources] if is_single else sources
    is_materialized = isinstance(iterable, list | tuple | np.ndarray)
    path_matcher = PathMatcher()
    file_versions: dict[str, tuple[int, ...]] = {}
    for index, source in enumerate(iterable):
        if isinstance(source, Image.Image | np.ndarray):
            frame = Frame(f"image {index}", source)
            yield frame if is_materialized else copy_frame(frame)  # an iterator may reuse one buffer
        elif isinstance(source, str | os.PathLike):
            path = Path(source)
            matched_path = path_matcher.match_path(path)
            name = os.fspath(source if matched_path == path else matched_path)
            if not is_materialized:
                _check_unchanged(name, file_versions)
            url = COLLAPSED_URL_PATTERN.sub(r"\1://", name)
            yield name if url == name or os.path.lexists(name) else url
        else:
            raise UsageError(f"An image must be a path, a PIL image or a NumPy array, not {type(source).__name__}.")


def _check_unchanged(path: str, file_versions: dict[str, tuple[int, ...]]) -> None:
    """Record the version of `path`, and raise `UsageError` if it had another. Files are read only later."""
    with suppress(OSError, ValueError):
        status = Path(path).stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns
        if file_versions.setdefault(path, version) != version:
            raise UsageError(
                f"The iterator names {path} again after rewriting it, so its earlier content is lost. "
                "Yield the images themselves, or give each file its own name."
            )


@dataclass(frozen=True)
class Shard:
    """Partition `number` of `count` disjoint partitions of the files. `number` 0 is the same as `count`."""

    number: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str | None) -> Self:
        """Parse "i/n", or None for all files. Raise `UsageError` for any other `text`."""
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", "1/1" if text is None else text)
        if not match or int(match[1]) > int(match[2]) or not int(match[2]):
            raise UsageError(f"`shard` takes i/n with i from 1 to n, such as 2/4, not '{text}'.")
        return cls(int(match[1]), int(match[2]))

    def contains_name(self, name: str) -> bool:
        """Decide by a hash of `name`, so that the answer does not depend on the other files."""
        digest = hashlib.sha256(os.fsencode(normalize_name(name))).digest()
        return (int.from_bytes(digest[:8], "big") - self.number) % self.count == 0


class InputImages:
    """The image sources of one shard of the sources, apart from those under `output_directory`.

    Directories are searched again for each pass, so their size costs no memory. An iterator that starts with
    an image in memory is read lazily if `allows_lazy`, and then supports only one pass.
    """

    def __init__(
        self, sources: Sources, shard: Shard, every: int, output_directory: PathLike | None, *, allows_lazy: bool
    ) -> None:
        self.shard = shard
        self.every = every
        self.excluded = [] if output_directory is None else [Path(output_directory).resolve()]
        self.skipped: SkipCounts = Counter()  # complete after `count_images`
        remaining = iterate_sources(sources)
        first = next(remaining, None)
        self.sources = [] if first is None else [first]
        self.lazy_sources: Iterator[str | Frame] | None = None
        if allows_lazy and isinstance(first, Frame) and isinstance(sources, Iterator):
            self.lazy_sources = remaining
        else:
            self.sources.extend(remaining)
        self.items = list(self._expand_sources(self._drop_system_files(self.sources)))
        self.videos = [item for item in self.items if isinstance(item, Video)]
        self.is_live = any(video.is_live for video in self.videos)
        self.directories = [Path(item) for item in self.items if isinstance(item, str) and is_directory(item)]
        if self.is_live and len(self.items) > 1:
            raise UsageError("A camera or a stream has no end, so it must be the only source. Start a run for each.")
        skipped = self.skipped.copy()
        if next(self._find_files(self.items, skipped), None) is None:
            location = f"in {', '.join(map(str, self.directories))}" if self.directories else "among the sources"
            details = directories.describe_skipped_files(skipped) or ["Check the path."]
            raise SistaError(" ".join([f"No images were found {location}.", *details]))

    def count_images(self) -> int:
        """Return the number of images and frames, or 0 if it is unknown, and update `skipped`."""
        if self.is_live or self.lazy_sources is not None:
            return 0
        files = filter(self._is_in_shard, self._find_files(self.items, self.skipped))
        return sum(
            math.ceil(item.estimate_frame_count() / self.every) if isinstance(item, Video) else 1 for item in files
        )

    def __iter__(self) -> Iterator[ImageSource]:
        lazy_files = self._find_files(self._expand_sources(self.lazy_sources or ()), self.skipped)
        for item in filter(self._is_in_shard, chain(self._find_files(self.items), lazy_files)):
            yield from item.read_frames(self.every) if isinstance(item, Video) else [item]

    def _find_files(
        self, items: Iterable[str | Frame | Video], skipped: SkipCounts | None = None
    ) -> Iterator[ImageSource | Video]:
        for item in items:
            yield from find_images([Path(item)], self.excluded, skipped) if isinstance(item, str) else [item]

    def _expand_sources(self, sources: Iterable[str | Frame]) -> Iterator[str | Frame | Video]:
        for source in sources:
            if isinstance(source, Frame):
                yield source
            elif video := Video.from_source(source):
                yield video
            elif _is_pattern(source):
                yield from list(self._expand_pattern(source)) or [source]
            else:
                yield source

    def _drop_system_files(self, sources: list[str | Frame]) -> Iterator[str | Frame]:
        """Drop the system entries that `find` or a shell pattern lists, unless every source has them."""
        system_names = [_find_system_names(source) for source in sources]
        common_names = frozenset.intersection(*system_names) if system_names else frozenset()
        for source, names in zip(sources, system_names, strict=True):
            if names == common_names:
                yield source
            else:
                self.skipped[SkipReason.SYSTEM_FILE] += 1

    def _expand_pattern(self, pattern: str) -> Iterator[str | Video]:
        spellings = {pattern, unicodedata.normalize("NFC", pattern), unicodedata.normalize("NFD", pattern)}
        # Not Path.glob, which takes no absolute pattern and matches hidden files.
        matches = {match for spelling in spellings for match in glob.iglob(spelling, recursive=True)}  # noqa: PTH207
        literal_names = Path(pattern).parts
        for match in sorted(matches):
            path = Path(match)
            is_system = any(_is_visible_system_entry(name) for name in path.parts if name not in literal_names)
            if is_system or any(path.resolve().is_relative_to(directory) for directory in self.excluded):
                continue
            if video := Video.from_source(match):
                yield video
            elif is_directory(path):
                if "**" not in pattern:  # a recursive pattern also matches the directory's files
                    yield match
            elif directories.is_user_image(path, self.skipped):
                yield match

    def _is_in_shard(self, item: ImageSource | Video) -> bool:
        if self.shard.count == 1:
            return True
        if isinstance(item, Frame) or self.is_live:
            return self.shard.contains_name(item.name)
        path = item if isinstance(item, Path) else item.name
        return self.shard.contains_name(os.path.relpath(path, self.shard_root))

    @cached_property
    def shard_root(self) -> str:
        """The deepest directory that holds every source. Paths below it do not depend on the mount point.

        A resumed run assigns the earlier run's value, so that a new source moves no file to another shard.
        """
        roots = {_get_source_directory(source) for source in self.sources if isinstance(source, str)}
        return os.path.commonpath([os.path.abspath(path) for path in roots or {Path()}])  # noqa: PTH100


def _is_pattern(source: str) -> bool:
    return WILDCARD_PATTERN.search(source) is not None and not os.path.lexists(source)


def _is_visible_system_entry(name: str) -> bool:
    """A pattern matches a hidden name only if it starts with a dot itself."""
    return not name.startswith(".") and is_system_entry(name)


def _find_system_names(source: str | Frame) -> frozenset[str]:
    names = source.split("/") if isinstance(source, str) else ()
    return frozenset(name for name in names if name.startswith("._") or _is_visible_system_entry(name))


def _get_source_directory(source: str) -> Path:
    path = Path(source)
    if _is_pattern(source):
        return next(parent for parent in path.parents if not WILDCARD_PATTERN.search(str(parent)))
    return path if is_directory(path) else path.parent
