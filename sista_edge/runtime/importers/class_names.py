"""Class names in output order, from the `classes` option: a list, a count, a directory, or a file to parse."""

import ast
import csv
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from timm.data.readers.reader_image_folder import find_images_and_targets
from timm.utils.misc import natural_key

from sista_edge.errors import SistaError, UsageError
from sista_edge.runtime.data.datasets import list_class_directories
from sista_edge.runtime.data.directories import is_directory, is_system_entry
from sista_edge.runtime.data.names import normalize_name
from sista_edge.runtime.importers.checkpoint import read_checkpoint

MAX_CLASSES = 100_000
MAX_FILE_NAME_LENGTH = 255  # `Path.exists` can raise OSError for a longer name
ORDER_HINT = "Set `classes` to the names in output order, as a list or a file."
DELIMITERS = "\t;,|"
INTEGER = re.compile(r"[-+]?\d+(\.0+)?")
NAME_HEADER = re.compile(r"(?i)((class|label|category|display)[ _-]?)?(name|label)s?|class(es)?|category")
INDEX_HEADER = re.compile(r"(?i)((class|label|category)[ _-]?)?(id|idx|index|number|num|no|nr)\.?|#|label|class|target")
COMMENT_LINE = re.compile(r"\s*(# |// |```)")
NESTED_LIST = re.compile(r"""(^|:)\s*\[.*,.*\]\s*$""")
# In `0,tench, Tinca tinca`, only the comma with no space after it is a delimiter.
COMMA_LINE = re.compile(r'(?P<index>\d+),(?P<name>[^\s\d,"](?:[^,"]|, )*)')
PUNCTUATED_LINES = (
    COMMA_LINE,
    re.compile(r"(?P<index>\d+)\s*(:|=>?|->)\s*(?P<name>.+)"),
    re.compile(r"(?P<name>.+?)\s*(:|=>?|->)\s*(?P<index>\d+)"),
    re.compile(r"[(\[]?(?P<index>\d+)([.)\]]|\s+[-–])\s+(?P<name>.+)"),
)
SPACED_LINES = (re.compile(r"(?P<index>\d+)\s+(?P<name>.+)"), re.compile(r"(?P<name>.+?)(\s+[-–])?\s+(?P<index>\d+)"))

type ClassOption = str | os.PathLike[str] | Sequence[str]


@dataclass(frozen=True)
class SavedClasses:
    """What a checkpoint or a hub config records about its classes."""

    names: tuple[str, ...] = ()
    uses_timm_order: bool = False  # timm's reader indexed the class directories, not ImageFolder
    unknown_order_cause: str = ""  # why class directories do not determine the order


class Column(NamedTuple):
    header: str  # empty if the table has no header row
    cells: Sequence[str]


class ClassListError(ValueError):
    """The class names or their order cannot be determined. The caller names the source."""


def resolve_classes(option: ClassOption | None, saved: SavedClasses, source_name: str) -> tuple[str, ...]:
    """Return the class names from `option` and `saved`, or an empty tuple if neither has any."""
    if option is None:
        if saved.unknown_order_cause and not saved.names:
            raise UsageError(f"{source_name} {saved.unknown_order_cause}. {ORDER_HINT}")
        return saved.names
    if isinstance(option, str | os.PathLike) and not str(option).isdecimal() and is_directory(Path(option)):
        option = _sort_class_directories(Path(option), saved, source_name)
    names = read_classes(option)
    if len(names) == len(saved.names):
        _check_saved_indices(names, saved.names, source_name)
    return names


def read_classes(option: ClassOption) -> tuple[str, ...]:
    """Return the distinct names in `option`: a list, a class count, a file or a dataset directory."""
    if isinstance(option, str | os.PathLike):
        option = _parse_class_option(os.fspath(option))
    elif isinstance(option, Mapping):
        option = sort_class_names(option)
    names = [str(name).strip() for name in option]
    name_counts = Counter(map(normalize_name, names))
    if duplicates := [name for name, count in name_counts.items() if name and count > 1]:
        raise UsageError(f"`classes` has '{duplicates[0]}' twice. Use a distinct name for each output.")
    if not 2 <= len(names) <= MAX_CLASSES or not all(names):
        raise UsageError(
            f"`classes` needs 2 to {MAX_CLASSES:,} names, none of them empty: a list such as cat,dog, "
            "a text or JSON file, or a directory of class directories."
        )
    return tuple(names)


def _parse_class_option(text: str) -> list[str]:
    if text.startswith("[") and text.endswith("]"):
        return [name.strip("' ") for name in _split_cells(text[1:-1].strip().rstrip(","))]
    if text.isdecimal():
        return [str(index) for index in range(min(int(text), MAX_CLASSES + 1))]
    if "," in text and not (len(text) <= MAX_FILE_NAME_LENGTH and Path(text).exists()):
        return _split_cells(text.strip().rstrip(","))
    path = Path(text)
    if path.is_dir():
        return list_class_directories(path)  # sorted, as by torchvision's ImageFolder
    if not path.exists():
        raise SistaError(f"{path} does not exist. Set `classes` to a file, a directory, or names such as cat,dog.")
    return _read_class_file(path)


def _sort_class_directories(directory: Path, saved: SavedClasses, source_name: str) -> list[str]:
    names = list_class_directories(directory)
    if saved.names and sorted(names) == sorted(saved.names):
        return list(saved.names)
    names_by_key = {_get_comparison_key(name): name for name in names}
    saved_keys = [_get_comparison_key(name) for name in saved.names]
    if saved_keys and sorted(names_by_key) == sorted(saved_keys):
        return [names_by_key[key] for key in saved_keys]
    if saved.unknown_order_cause:
        cause = f"{source_name} {saved.unknown_order_cause}"
        raise UsageError(f"{cause}, so {directory} does not determine the class order. {ORDER_HINT}")
    if not saved.uses_timm_order:
        return names
    # timm's classes are the directories that contain images, at any depth.
    samples, _ = find_images_and_targets(str(directory), sort=False)
    paths = (Path(path).relative_to(directory) for path, _ in samples)
    leaf_names = {path.parent.name for path in paths if not any(map(is_system_entry, path.parts))}
    if "" in leaf_names:
        raise UsageError(f"{directory} has images outside its class directories. {ORDER_HINT}")
    names = sorted(leaf_names or names, key=natural_key)
    for first, second in pairwise(names):
        if natural_key(first) == natural_key(second):
            raise UsageError(f"timm's class order is undefined for '{first}' and '{second}'. {ORDER_HINT}")
    return names


def _check_saved_indices(names: Sequence[str], saved_names: Sequence[str], source_name: str) -> None:
    """Reject `names` that move a saved class to another index. Renaming a class is allowed."""
    saved_indices = {_get_comparison_key(name): index for index, name in enumerate(saved_names)}
    for index, (name, saved_name) in enumerate(zip(names, saved_names, strict=True)):
        key = _get_comparison_key(name)
        if key in saved_indices and key != _get_comparison_key(saved_name):
            raise UsageError(
                f"`classes` has '{name}' at index {index}, and {source_name} has it at index "
                f"{saved_indices[key]}. Omit `classes`, or list the names in the saved order."
            )


def _get_comparison_key(name: str) -> str:
    return normalize_name(name).casefold()


def _read_class_file(path: Path) -> list[str]:
    try:
        if path.suffix.lower() in (".pkl", ".pickle", ".pt", ".pth"):  # timm's --class-map takes a pickle
            return sort_class_names(read_checkpoint(path).get(""))
        text = path.read_text("utf-8-sig").strip()
        if path.suffix.lower() == ".json" or (text.startswith(("[", "{")) and text.endswith(("]", "}"))):
            return sort_class_names(json.loads(text) if re.match(r'.\s*"', text) else ast.literal_eval(text))
        return _parse_text(text)
    except ClassListError as error:
        raise SistaError(
            f"Cannot read the classes in {path}: {error}. "
            'Use rows of index,name, or a JSON list in output order, such as ["cat", "dog"].'
        ) from error
    except (ValueError, TypeError, SyntaxError, RecursionError, csv.Error) as error:
        raise SistaError(
            f"{path} is not a list of classes. Save it in UTF-8, with one name per line or as a JSON list."
        ) from error


def sort_class_names(content: Any) -> list[str]:
    """Return the names in index order. `content` is a list, or a map between names and indices."""
    if isinstance(content, Mapping):
        is_keyed_by_name = all(isinstance(value, int) for value in content.values())
        indices = list(content.values() if is_keyed_by_name else content.keys())
        names = list(content.keys() if is_keyed_by_name else content.values())
        if {str(index) for index in indices} != {str(index) for index in range(len(indices))}:
            raise ClassListError(f"expected each index from 0 to {len(indices) - 1} once")
        content = _sort_by_index([int(index) for index in indices], names)
    if not isinstance(content, list | tuple) or not all(isinstance(name, str | int) for name in content):
        raise ClassListError("expected a list of names, or a map between names and indices")
    return [str(name) for name in content]


def _split_cells(line: str, delimiter: str = ",") -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _parse_text(text: str) -> list[str]:
    if "\0" in text:
        raise ValueError("NUL character")
    lines = [line for line in text.splitlines() if line.strip(f' "{DELIMITERS}') and not COMMENT_LINE.match(line)]
    if nested_list := next(filter(NESTED_LIST.search, lines), None):
        raise ClassListError(f"the line {nested_list[:60]!r} contains a list among other text")
    stripped_lines = [line.strip().strip(",;") for line in lines]
    if len(lines) == 1:
        return _split_cells(stripped_lines[0])
    if all(map(COMMA_LINE.fullmatch, stripped_lines)):
        return _parse_numbered_lines(stripped_lines) or []
    return _parse_table(lines) or _parse_numbered_lines(stripped_lines) or _parse_plain_lines(stripped_lines)


def _parse_table(lines: Sequence[str]) -> list[str] | None:
    """Parse a table that has a header or an integer column. Return None for other `lines`."""
    for delimiter in DELIMITERS:
        rows = [_split_cells(line, delimiter) for line in lines]
        while rows and sum(map(bool, rows[0])) < 2:  # a title
            del rows[0]
        padded_columns = zip_longest(*rows, fillvalue="")
        columns = [cells for cells in padded_columns if any(cells[1:]) or NAME_HEADER.fullmatch(cells[0])]
        if len(rows) < 2 or len(columns) < 2:
            continue
        if any(map(_is_integer_column, columns)):
            return _read_columns([Column("", cells) for cells in columns])
        has_name_header = any(NAME_HEADER.fullmatch(cells[0]) for cells in columns)
        if has_name_header or any(len(cells) > 2 and _is_integer_column(cells[1:]) for cells in columns):
            return _read_columns([Column(cells[0], cells[1:]) for cells in columns])
    return None


def _read_columns(columns: Sequence[Column]) -> list[str]:
    """Return the name column in the order of the index column."""
    text_columns = [column for column in columns if not _is_integer_column(column.cells)]
    marked_columns = [column for column in text_columns or columns if NAME_HEADER.fullmatch(column.header)]
    name_columns = (
        [column for column in marked_columns if "name" in column.header.lower()]
        or marked_columns
        or text_columns
        or [column for column in columns if not _is_consecutive_range(_parse_integers(column.cells))]
    )
    if len(name_columns) != 1:
        raise ClassListError("several columns could contain the names, and no header marks one as 'name'")
    names = name_columns[0].cells
    other_columns = [column for column in columns if column is not name_columns[0]]
    for header, cells in other_columns:
        if any(map(INTEGER.fullmatch, cells)) and not _is_integer_column(cells) and INDEX_HEADER.fullmatch(header):
            raise ClassListError(f"the column '{header}' has a value that is not an integer")
    integer_columns = [column for column in other_columns if _is_integer_column(column.cells)]
    index_columns = [column for column in integer_columns if INDEX_HEADER.fullmatch(column.header)]
    index_columns = index_columns or _find_unmarked_index_columns(integer_columns, columns[0])
    orders = {tuple(_sort_by_index(_parse_integers(cells), names)) for _, cells in index_columns}
    if len(orders) > 1:
        raise ClassListError("two columns could contain the indices, and they give different orders")
    return list(orders.pop() if orders else names)


def _find_unmarked_index_columns(integer_columns: Sequence[Column], first_column: Column) -> list[Column]:
    """Return the `integer_columns` that contain indices, not counts or ranks, when no header marks one."""
    index_columns = []
    for column in integer_columns:
        header, cells = column
        values = _parse_integers(cells)
        if not _is_consecutive_range(values):
            continue
        if not header and (column is first_column or min(values) <= 1):
            index_columns.append(column)
        elif values != sorted(values):
            label = header or cells[0]
            raise ClassListError(f"the column '{label}' could contain the indices, and would reorder the rows")
    return index_columns or [column for column in integer_columns if not column.header]


def _parse_numbered_lines(lines: Sequence[str]) -> list[str] | None:
    """Parse lines such as `0: cat` or `cat 0`, below an optional header. Return None for other `lines`."""
    for pattern in (*PUNCTUATED_LINES, *SPACED_LINES):
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        indices = [int(match["index"]) for match in matches]
        names = [_strip_quotes(match["name"]) for match in matches]
        if len(matches) < 2 or (pattern in SPACED_LINES and _has_numbers_in_names(indices, names)):
            continue
        unnumbered_lines = [line for line in lines[1:] if not pattern.fullmatch(line)]
        if not unnumbered_lines:
            if pattern is SPACED_LINES[0] and _has_trailing_number_column(names):
                raise ClassListError(f"the last word of '{names[0]}' could be a third column")
            return _sort_by_index(indices, names)
        if 2 * len(matches) > len(lines):
            raise ClassListError(f"the line '{unnumbered_lines[0]}' has no index, and most lines have one")
    return None


def _has_trailing_number_column(names: Sequence[str]) -> bool:
    """True for `cat 120` and `dog 88`, and False for `grade 1` and `grade 2`."""
    matches = [match for name in names if (match := re.fullmatch(r"(.+?)\s+\d+(\.\d+)?", name))]
    return len({match[1] for match in matches}) == len(names)


def _has_numbers_in_names(numbers: Sequence[int], names: Sequence[str]) -> bool:
    """True for names such as `1 star`, `grade 2` and `Boeing 737`."""
    stems = {name.casefold().removesuffix("s") for name in names}
    if _is_consecutive_range(numbers) and min(numbers) <= 1:
        return len(stems) == 1
    return min(numbers) > 1 or len(stems) < len(names)


def _parse_plain_lines(lines: Sequence[str]) -> list[str]:
    for delimiter in DELIMITERS:
        # In a name such as "tench, Tinca tinca", a space follows the comma.
        separator = re.compile(r",\S" if delimiter == "," else re.escape(delimiter))
        table_lines = [line for line in lines if separator.search(line) and len(_split_cells(line, delimiter)) > 1]
        if 2 * len(table_lines) > len(lines):
            raise ClassListError(f"'{table_lines[0]}' has several columns, and no header marks one as 'name'")
    if all(line.startswith(("- ", "* ")) for line in lines):
        lines = [line[2:] for line in lines]
    return [_strip_quotes(line) for line in lines]


def _strip_quotes(text: str) -> str:
    match = re.fullmatch(r"""(["'])(.*)\1""", text.strip())
    return match[2].replace(2 * match[1], match[1]) if match else text.strip()


def _sort_by_index[Name](indices: Sequence[int], names: Sequence[Name]) -> list[Name]:
    if not _is_consecutive_range(indices):
        raise ClassListError(
            f"expected {len(indices)} consecutive indices, got {len(set(indices))} distinct values "
            f"from {min(indices)} to {max(indices)}"
        )
    return [name for _, name in sorted(zip(indices, names, strict=True))]


def _is_integer_column(cells: Sequence[str]) -> bool:
    return all(map(INTEGER.fullmatch, cells))


def _parse_integers(cells: Sequence[str]) -> list[int]:
    return [int(cell.partition(".")[0]) for cell in cells]


def _is_consecutive_range(indices: Sequence[int]) -> bool:
    start = max(0, min(indices, default=0))
    return sorted(indices) == list(range(start, start + len(indices)))
