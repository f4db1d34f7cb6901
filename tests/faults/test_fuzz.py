"""For any file content, each reader returns a result or raises `SistaError`.

Each test also requires the correct result for the unedited file, so a reader that rejects everything fails.
"""

import io
import json
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from sista_edge import api
from sista_edge.console import formatters
from sista_edge.errors import SistaError
from sista_edge.runtime.bundle.specs import Preprocessing
from sista_edge.runtime.data.datasets import read_examples
from sista_edge.runtime.data.decoding import read_image
from sista_edge.runtime.importers.class_names import read_classes
from sista_edge.runtime.infer.tables import TableReader, create_format, get_columns, write_table

pytestmark = pytest.mark.filterwarnings("ignore")
deterministic_settings = settings(
    max_examples=120, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
PIXELS = np.random.default_rng(0).integers(0, 2**16, (9, 7, 3), dtype=np.uint16)
EDITS = st.lists(st.tuples(st.integers(0, 400), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=4)
EDGE_CASE_VALUES = [None, True, -1, 0, 10**400, 1.5, float("nan"), "", "../x", [], [[]], [1, 2], {}, {"a": None}]


def apply_edits(content, edits):
    for offset, length, replacement in edits:
        offset %= len(content) + 1
        content = content[:offset] + replacement + content[offset + length :]
    return content


def encode_test_image(format):
    if format.startswith("."):
        return cv2.imencode(format, PIXELS)[1].tobytes()
    buffer = io.BytesIO()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS.astype(np.uint8)).save(buffer, format, exif=exif)
    return buffer.getvalue()


def run_fuzz_test(file, content, read_file):
    """Call `read_file` on random edits of `content`. It must reject some, and raise only `SistaError`."""
    errors = []

    @deterministic_settings
    @given(edits=EDITS)
    def read_edited_file(edits):
        file.write_bytes(apply_edits(content, edits))
        try:
            read_file()
        except SistaError as error:
            errors.append(error)

    read_edited_file()
    assert errors


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP", "GIF", "BMP", ".png", ".tif", ".ppm"])
def test_image_decoder_raises_only_sista_errors(format):
    file = Path("a")

    def read_pixels():
        pixels = read_image(file, Preprocessing(8))
        assert pixels.shape == (8, 8, 3)
        return pixels

    file.write_bytes(encode_test_image(format))
    expected_mean = (PIXELS >> 8 if format.startswith(".") else PIXELS.astype(np.uint8)).mean()
    assert read_pixels().mean() == pytest.approx(expected_mean, abs=3)
    run_fuzz_test(file, encode_test_image(format), read_pixels)


def test_label_csv_reader_raises_only_sista_errors():
    file = Path("a.csv")
    content = b'\xef\xbb\xbfPath;Label\r\n"a;b.png";cat\r\n;\r\nc\\d.png;dog\r\n'

    def read_rows():
        rows = list(read_examples(file))
        assert all(row.label for row in rows)
        return [(row.path, row.label) for row in rows]

    file.write_bytes(content)
    assert read_rows() == [(Path("a;b.png"), "cat"), (Path("c/d.png"), "dog")]
    run_fuzz_test(file, content, read_rows)


@pytest.mark.parametrize(
    ("name", "content"), [("a.json", b'{"0": "cat", "1": "dog"}'), ("a.txt", b"id,name\n0,cat\n1,dog\n")]
)
def test_class_name_reader_raises_only_sista_errors(name, content):
    file = Path(name)

    def read_names():
        names = read_classes(file)
        assert all(isinstance(name, str) for name in names)
        return names

    file.write_bytes(content)
    assert read_names() == ("cat", "dog")
    run_fuzz_test(file, content, read_names)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_table_reader_raises_only_sista_errors(name):
    file = Path(name)
    with write_table(file, get_columns(1), force=True) as table:
        for path in ("=a", 'b"\n', "c"):
            table.write_row({"path": path, "label": "cat", "confidence": 0.5})

    reader = TableReader(file, create_format(file, get_columns(1)))
    assert [row["label"] for row in reader] == ["cat"] * 3
    run_fuzz_test(file, file.read_bytes(), lambda: list(reader))


def iterate_key_paths(value, key_path=()):
    yield key_path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(1, len(value))):
            yield from iterate_key_paths(value[key], (*key_path, key))


def test_manifest_reader_raises_only_sista_errors(adapted):
    original = (shutil.copytree(adapted, Path("bundle")) / "manifest.json").read_text()
    assert list(formatters.format_inspection_result(api.inspect(model="bundle")))
    rejected_count = 0
    for *key_path, key in filter(None, iterate_key_paths(json.loads(original))):
        for value in EDGE_CASE_VALUES:
            manifest = json.loads(original)
            reduce(getitem, key_path, manifest)[key] = value
            Path("bundle/manifest.json").write_text(json.dumps(manifest))
            try:
                assert list(formatters.format_inspection_result(api.inspect(model="bundle")))
            except SistaError:
                rejected_count += 1
    assert rejected_count > 300
