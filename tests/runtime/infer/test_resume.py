import csv
import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from sista_edge import api
from sista_edge.errors import SistaError
from sista_edge.runtime.infer.tables import get_columns
from tests.helpers import interrupt_at, write_digits

predict = functools.partial(api.predict, model="digits", batch_size=2, top_k=2)


@pytest.fixture
def names(shot):
    names = ["=a.png", 'b"\n,.png', "c\r=1.png", "\udcff.png", "e.png", "f.png", "g.png"]
    for name in names:
        shutil.copy(shot, name)
    return ["missing.png", *names]


def run_until_interrupt(names, out, **options):
    with pytest.raises(KeyboardInterrupt):
        predict(names, out=out, progress=interrupt_at("Predicting", 6), **options)
    (partial_path,) = Path().glob("*.partial")
    return partial_path


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_partial_table_truncated_at_any_offset_resumes_to_identical_table(names, suffix):
    expected_path = Path(f"expected{suffix}")
    out = Path(f"out{suffix}")
    predict(names, out=expected_path)
    partial_path = run_until_interrupt(names, out)
    written = partial_path.read_bytes()
    assert not out.exists()
    for size in [*range(0, len(written), 13), len(written)]:
        out.unlink(missing_ok=True)
        partial_path.write_bytes(written[:size])
        result = predict(names, out=out, resume=True)
        assert (result.images, result.unreadable) == (7, 1)
        assert out.read_bytes() == expected_path.read_bytes() and not partial_path.exists()
    assert result.resumed == 6


@pytest.mark.parametrize(
    ("options", "partial_name", "model_key"),
    [
        ({}, "a.csv.66fe8d02.partial", "a90ca2f87816e952"),
        ({"top_k": 2, "shard": "1/2", "camera_range": 12}, "b.jsonl.a19fcd56.partial", "7613e88794b9ab15"),
    ],
)
def test_stored_keys_match_those_of_earlier_releases(labeled, options, partial_name, model_key):
    """The keys hash the `repr` of `Checksum`, `Preprocessing` and `Shard`, with the weights of `digits`."""
    out = partial_name.rsplit(".", 2)[0]
    with pytest.raises(KeyboardInterrupt):
        api.predict(labeled, model="digits", out=out, batch_size=2, progress=interrupt_at("Predicting", 2), **options)
    assert [path.name for path in Path().glob("*.partial")] == [partial_name]
    try:
        os.setxattr(partial_name, "user.probe", b"")
    except OSError:
        pytest.skip("the file system has no extended attributes")
    origin = json.loads(os.getxattr(partial_name, "user.sista_edge.origin"))
    assert origin.pop("model_key") == model_key
    assert origin.keys() == {"base_directory", "relative_base_directory", "shard_root", "sha256"}


def test_resume_of_finished_table_adds_only_new_files(names):
    assert predict(names[:3], out="out.csv", resume=True).resumed == 0
    assert predict(names, out="out.csv", resume=True).resumed == 3
    predict(names, out="expected.csv")
    assert Path("out.csv").read_bytes() == Path("expected.csv").read_bytes()


def test_resume_rejects_partial_table_from_different_model(names, adapted):
    partial_path = run_until_interrupt(names, "out.csv", model=adapted)
    with pytest.raises(SistaError, match="another model"):
        predict(names, out="out.csv", resume=True)
    assert list(Path().glob("out.*")) == [partial_path]


@pytest.mark.parametrize(
    "text", ["unrelated", "path,label\na,b\n", ",".join(get_columns(2)) + '\na,1,1,5",,\nb,1,1,,,\n']
)
def test_resume_rejects_unrelated_file_without_modifying_it(names, text):
    Path("out.csv").write_text(text)
    with pytest.raises(SistaError, match="cannot continue"):
        predict(names, out="out.csv", resume=True)
    assert [file.read_text() for file in Path().glob("out.*")] == [text]


def test_concurrent_run_on_same_table_is_rejected(names):
    def start_second_run(*_):
        with pytest.raises(SistaError, match="Another run"):
            predict(names, out="out.csv")

    predict(names, out="out.csv", progress=start_second_run)
    assert predict(names, out="out.csv", resume=True).resumed == len(names)


def read_paths(table):
    return [row["path"] for row in csv.DictReader(Path(table).read_text().splitlines())]


def remove_extended_attributes(path):
    """Recreate `path` with the same content, as a copy does."""
    content = Path(path).read_bytes()
    Path(path).unlink()
    Path(path).write_bytes(content)


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
def test_finished_table_is_resumed_only_by_its_model(false_color_digits, adapted, out, is_copied):
    """On source-domain images, the gate of `adapted` would give the same rows as `digits`."""
    predict(false_color_digits, out=out, limit=20)
    if is_copied:
        remove_extended_attributes(out)
    content = Path(out).read_bytes()
    with pytest.raises(SistaError, match="another model"):
        predict(false_color_digits, out=out, model=adapted, resume=True)
    assert [path.read_bytes() for path in Path().glob("out.*")] == [content]
    result = predict(false_color_digits, out=out, resume=True)
    assert (result.resumed, result.images) == (20, 200)


def test_overwritten_table_is_checked_by_its_rows(false_color_digits, adapted):
    predict(false_color_digits, out="out.csv")
    predict(false_color_digits, out="other.csv", model=adapted)
    shutil.copyfile("other.csv", "out.csv")
    with pytest.raises(SistaError, match="another model"):
        predict(false_color_digits, out="out.csv", resume=True)


def test_deleted_rows_are_predicted_again(labeled):
    predict(labeled, out="out.csv")
    content = Path("out.csv").read_text()
    Path("out.csv").write_text("".join(content.splitlines(keepends=True)[:11]))
    assert predict(labeled, out="out.csv", resume=True).resumed == 10
    assert Path("out.csv").read_text() == content


def test_resume_rejects_table_with_unverifiable_model(shot):
    shutil.copy(shot, "old.png")
    predict("old.png", out="out.csv")
    Path("old.png").unlink()
    remove_extended_attributes("out.csv")
    with pytest.raises(SistaError, match="no record of its model"):
        predict(shot, out="out.csv", resume=True)


@pytest.mark.parametrize("spelling", ["./set/", "set/../set", "link", "{cwd}/set", "set/*/*.png"])
def test_resuming_ignores_directory_spelling(spelling):
    write_digits(Path("set"), count=1)
    Path("link").symlink_to("set")
    predict("set", out="out.csv", limit=4)
    result = predict(spelling.format(cwd=Path.cwd()), out="out.csv", resume=True)
    assert (result.resumed, result.images) == (4, 10)


def test_resuming_from_another_working_directory(monkeypatch):
    write_digits(Path("project/set"), count=1)
    monkeypatch.chdir("project")
    predict("set", out="out.csv", limit=4)
    monkeypatch.chdir("..")
    Path("project").rename("moved")
    result = predict("moved/set", out="moved/out.csv", resume=True)
    assert (result.resumed, result.images) == (4, 10)
    resolved = [os.path.realpath(Path("moved", path)) for path in read_paths("moved/out.csv")]
    assert resolved == [os.path.realpath(f"moved/set/{digit}/0.png") for digit in range(10)]


def test_repeating_without_resume_keeps_saved_rows(names):
    partial_path = run_until_interrupt(names, "out.csv")
    content = partial_path.read_bytes()
    with pytest.raises(SistaError, match=r"`resume` to keep them, or `force`"):
        predict(names, out="out.csv")
    assert partial_path.read_bytes() == content
    assert predict(names, out="out.csv", force=True).resumed == 0


def test_partial_table_does_not_replace_newer_table(names):
    partial_path = run_until_interrupt(names, "out.csv")
    os.utime(partial_path, (0, 0))
    Path("out.csv").write_text("edited")
    with pytest.raises(SistaError, match="changed after"):
        predict(names, out="out.csv", resume=True)
    assert Path("out.csv").read_text() == "edited"


def test_new_source_moves_no_file_to_another_shard():
    for name in ("days/1", "days/2"):
        write_digits(Path(name), count=1)
    for sources in (["days/1"], ["days/1", "days/2"]):
        for index in range(2):
            predict(sources, out=f"{index}.csv", shard=f"{index}/2", resume=True)
    assert sorted(read_paths("0.csv") + read_paths("1.csv")) == sorted(map(str, Path("days").rglob("*.png")))


def test_resume_rejects_rows_of_different_arrays():
    images = np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), np.uint8)
    predict(images[:3], out="out.csv")
    with pytest.raises(SistaError, match="other images"):
        predict(iter(images[3:]), out="out.csv", resume=True)
    assert predict(iter(images), out="out.csv", resume=True).resumed == 3


def test_moved_directory_is_distinguished_from_new_files_with_the_same_names():
    predict(write_digits(Path("old"), count=1), out="out.csv")
    Path("old").rename("moved")
    with pytest.raises(SistaError, match="are now in"):
        predict("moved", out="out.csv", resume=True)
    assert predict(write_digits(Path("new"), count=1, seed=1), out="out.csv", resume=True).images == 20


def test_bundle_and_its_graph_are_one_model_in_fp32_only(exported, shot):
    predict(shot, model=exported, out="out.csv")
    assert predict(shot, model=exported / "classifier.onnx", out="out.csv", resume=True).resumed == 1
    with pytest.raises(SistaError, match="another model"):
        predict(shot, model=exported, precision="int8", out="out.csv", resume=True)


def test_unknown_label_is_rejected_in_a_row_that_cannot_be_predicted_again(labeled):
    predict(labeled, out="out.csv")
    with Path("out.csv").open("a") as table:
        table.write("deleted.png,cat,0.9,,dog,0.1\n")
    content = Path("out.csv").read_bytes()
    with pytest.raises(SistaError, match="'cat', which is not a class"):
        predict(labeled, out="out.csv", resume=True)
    assert [path.read_bytes() for path in Path().glob("out.*")] == [content]
