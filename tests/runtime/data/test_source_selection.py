"""Which files and frames become rows."""

import itertools
import shutil
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from sista_edge import api
from sista_edge.console import formatters
from sista_edge.errors import SistaError
from sista_edge.runtime.data.pen_digits import draw_digit
from tests.helpers import QUICK, edit_manifest

DIGITS = [draw_digit(digit, np.random.default_rng(0)) for digit in range(10)]
SYSTEM_FILES = [
    "@eaDir/a.png/SYNOPHOTO_THUMB_M.jpg",
    "SYNOFILE_THUMB_S.jpg",
    "#recycle/a.png",
    "@Recently-Snapshot/a.png",
    "$Recycle.Bin/a.png",
    "AlbumArt_{0A}_Large.jpg",
    "THMBNL/C0001T01.JPG",
]


def predict_rows(sources, **options):
    return api.predict(sources, model="digits", **options).predictions


def copy_file(source, *destinations):
    for destination in destinations:
        Path(destination).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, destination)


def iterate_reused_buffer(images):
    buffer = np.empty_like(DIGITS[0])
    for image in images:
        buffer[:] = image
        yield buffer


def test_iterator_may_reuse_its_buffer(shot):
    expected = predict_rows(DIGITS)
    assert len({row.label for row in expected}) > 5
    pages = [Image.fromarray(digit) for digit in DIGITS]
    pages[0].save("stack.tif", save_all=True, append_images=pages[1:])
    with Image.open("stack.tif") as stack:
        assert predict_rows(ImageSequence.Iterator(stack)) == expected
    assert predict_rows(iterate_reused_buffer(DIGITS)) == expected
    after_path = predict_rows(itertools.chain([shot], iterate_reused_buffer(DIGITS)))
    assert [row.label for row in after_path[1:]] == [row.label for row in expected]


def test_infinite_iterator_is_read_lazily():
    assert len(predict_rows(iterate_reused_buffer(itertools.cycle(DIGITS)), limit=12)) == 12


def test_copied_image_is_rotated_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(DIGITS[7])).save("rotated.png", exif=exif)
    with Image.open("rotated.png") as image:
        assert predict_rows(iter([image])) == predict_rows([DIGITS[7]])


def test_system_thumbnails_are_not_data(shot):
    copy_file(shot, "set/3/a.png", *(f"set/3/{name}" for name in SYSTEM_FILES), "set/@eaDir/3/cover.jpg")
    shell_expansion = ["set/3", "set/@eaDir"]
    for sources in ("set", "set/**", "set/*", shell_expansion):
        assert [row.path for row in predict_rows(sources)] == ["set/3/a.png"]
    assert api.eval("set", model="digits").images == 1
    assert len(predict_rows("set/3/#recycle")) == len(predict_rows("set/3/#recycle/*")) == 1


def test_skipped_files_are_counted(shot):
    copy_file(shot, "set/3/a.png", "set/3/a.CR2", "set/3/a.mp4", "set/3/b.MOV", "set/3/a.txt", "set/loose.png")
    result = api.predict("set", model="digits")
    assert result.skipped == {"video": 2, "unsupported_format": 1}
    assert "Skipped videos, which predict reads only by name or pattern: 2." in formatters.format_prediction_result(
        result
    )
    assert api.eval("set", model="digits").skipped == {"video": 2, "unsupported_format": 1, "no_class": 1}
    copy_file(shot, "clips/a.mp4")
    with pytest.raises(SistaError, match=r"No images were found in clips. Skipped videos.*: 1"):
        predict_rows("clips")


def test_shards_spread_files_with_one_base_name(shot):
    paths = [f"here/{index}/camera/frame.png" for index in range(30)]
    copy_file(shot, *paths)
    shutil.copytree("here", "mount/there")
    shards = [[row.path for row in predict_rows("here", shard=f"{index}/3")] for index in range(3)]
    assert min(map(len, shards)) >= 5
    assert Counter(itertools.chain(*shards)) == Counter(paths)
    for sources in (Path("mount/there").absolute(), "here/*/*/*.png", sorted(paths)):
        indices = [Path(row.path).parts[-3] for row in predict_rows(sources, shard="0/3")]
        assert indices == [Path(path).parts[-3] for path in shards[0]]


@pytest.mark.parametrize(("saved_form", "typed_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_names_match_across_unicode_forms(bundle, shot, saved_form, typed_form):
    label = predict_rows(shot)[0].label
    typed = unicodedata.normalize(typed_form, "café noir")
    saved = unicodedata.normalize(saved_form, "café\u00a0noir")
    other_bundle = shutil.copytree(bundle, "other")
    for directory, name in ((bundle, typed), (Path(other_bundle), saved)):
        classes = [name if str(digit) == label else str(digit) for digit in range(10)]
        edit_manifest(directory, lambda manifest: manifest["classifier"].update(classes=classes))  # noqa: B023
    copy_file(shot, f"set/{saved}/{saved}.png")
    Path("labels.csv").write_text(f"path,label\nset/{typed}/{typed}.png,{saved}\n")
    for data in ("set", "labels.csv"):
        result = api.eval(data, model=bundle, compare=other_bundle, backend="torch")
        assert (result.images, list(result.confusion)) == (1, [typed])
        assert result.compared.confusion == result.confusion
    assert predict_rows(f"set/{typed}/{typed}.png")[0].label == label
    assert predict_rows(f"set/{typed[:-5]}*/*.png")[0].label == label


def test_report_and_preview_stay_outside_the_bundle(shot):
    copy_file(shot, "frames/a.png")
    Path("frames/night.report.html").write_text("mine")
    with pytest.raises(SistaError, match="did not write it"):
        api.adapt(shot, out="frames/night", force=True, **QUICK)
    Path("frames/night.report.html").unlink()
    for _ in range(2):
        result = api.adapt("frames", out="frames/night", force=True, export=False, **QUICK)
        assert result.images == 1
    assert result.report == Path("frames/night.report.html")
    assert "data:image/png" in result.report.read_text()
    assert Image.open(result.preview).width > 96
    assert {path.suffix for path in result.out.iterdir()} == {".json", ".safetensors"}
    assert [row.path for row in predict_rows("frames")] == ["frames/a.png"]


def test_iterator_that_rewrites_one_file_is_refused():
    def iterate_one_path():
        for digit in DIGITS:
            Image.fromarray(digit).save("frame.png")
            yield "frame.png"

    with pytest.raises(SistaError, match="after rewriting it"):
        predict_rows(iterate_one_path())


def test_thumbnails_in_a_list_are_skipped_and_counted(shot):
    paths = ["set/a.png", "set/._a.png", *(f"set/{name}" for name in SYSTEM_FILES)]
    copy_file(shot, *paths)
    result = api.predict(paths, model="digits")
    assert (result.images, result.skipped) == (1, {"system_file": len(paths) - 1})


def test_url_in_a_path_keeps_its_password_out_of_messages():
    url = Path("ftp://admin:secret@127.0.0.1/frame.png")
    (row,) = predict_rows(url)
    assert row.path == "ftp://127.0.0.1"
    assert "secret" not in row.error
    with pytest.raises(SistaError, match=r"ftp://127.0.0.1 is a URL"):
        api.adapt(url)


def test_video_with_an_unknown_extension_is_named_as_one():
    Path("clip.part").write_bytes(b"\0\0\0\x18ftypisom")
    assert "is a video" in predict_rows("clip.part")[0].error
