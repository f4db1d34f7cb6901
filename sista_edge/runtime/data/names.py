"""Matching class names and paths that render identically but differ in their code points.

macOS stores accents decomposed, and text that was pasted from a page holds no-break and zero-width spaces.
"""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

CACHED_DIRECTORY_COUNT = 1024


def normalize_name(name: str) -> str:
    """Return `name` in NFC, with no format characters, and with each run of whitespace as one space."""
    if not name.isascii():
        visible = "".join(character for character in name if unicodedata.category(character) != "Cf")
        name = unicodedata.normalize("NFC", visible)
    return " ".join(name.split())


class NameMatcher:
    """Maps a name to its spelling among the known names."""

    def __init__(self, known_names: Iterable[str]) -> None:
        self._spellings: defaultdict[str, set[str]] = defaultdict(set)
        for name in known_names:
            self._spellings[normalize_name(name)].add(name)

    def match_name(self, name: str) -> str:
        """Return the known spelling of `name`, or `name` itself if there is none or more than one."""
        spellings = self._spellings.get(normalize_name(name), ())
        return next(iter(spellings)) if len(spellings) == 1 else name


class PathMatcher:
    """Maps a path to its spelling in the file system. It caches directory listings, so use one per pass."""

    def __init__(self) -> None:
        self._get_matcher = lru_cache(CACHED_DIRECTORY_COUNT)(_create_directory_matcher)

    def match_path(self, path: Path) -> Path:
        """Return `path` if it exists, and otherwise with each component in its directory's spelling."""
        if not path.name or os.path.lexists(path):
            return path
        directory = Path(path.anchor)
        for name in path.relative_to(directory).parts:
            is_exact = os.path.lexists(directory / name)
            directory /= name if is_exact else self._get_matcher(directory).match_name(name)
        return directory


def _create_directory_matcher(directory: Path) -> NameMatcher:
    try:
        return NameMatcher(path.name for path in directory.iterdir())
    except (OSError, ValueError):  # opening the file reports the cause
        return NameMatcher(())
