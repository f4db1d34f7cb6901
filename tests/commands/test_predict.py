import csv
import json
import shutil
from pathlib import Path

import pytest

from sista_edge import api
from sista_edge.errors import BundleError, SistaError, UsageError
from tests.helpers import edit_manifest, start_python, write_digits


def test_backends_batch_sizes_and_onnx_file_agree(labeled, adapted, tmp_path):
    expected = api.predict(labeled, model=adapted, backend="torch", device="cpu").predictions
    graph = shutil.copy(adapted / "classifier.onnx", tmp_path)
    for options in ({"model": adapted}, {"model": adapted, "batch_size": 7}, {"model": graph}):
        result = api.predict(labeled, device="cpu", **options)
        assert result.backend == "onnxruntime"
        assert [(row.path, row.label) for row in result.predictions] == [(row.path, row.label) for row in expected]
        confidences = [row.confidence for row in result.predictions]
        assert confidences == pytest.approx([row.confidence for row in expected], abs=1e-4)


def test_onnxruntime_runs_without_torch(labeled):
    script = (
        "import sys; from sista_edge.cli import app\n"
        "for name in ('predict', 'eval'): app([name, sys.argv[1], '--model=digits'], standalone_mode=False)\n"
        "print('onnxruntime' in sys.modules, 'torch' in sys.modules)"
    )
    assert start_python("-c", script, labeled).communicate()[0].endswith("True False\n")


def test_csv_and_json_lines_hold_the_same_rows(shot):
    names = ["=1+1.png", 'a "b", é.png', "bad.png"]
    for name in names[:2]:
        shutil.copy(shot, name)
    Path("bad.png").write_text("no")
    for out in ("rows.csv", "rows.jsonl"):
        result = api.predict(names, model="digits", out=out)
        assert (result.images, result.unreadable, result.predictions) == (2, 1, None)
    table = list(csv.DictReader(Path("rows.csv").read_text("utf-8").splitlines()))
    lines = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    assert [row["path"] for row in lines] == names
    assert [row["path"] for row in table] == ["./=1+1.png", *names[1:]]
    assert [row["label"] or None for row in table] == [row["label"] for row in lines]
    assert "not an image" in table[2]["error"] and lines[2]["label"] is None


def test_existing_table_is_kept_unless_forced(shot):
    Path("rows.csv").write_text("existing")
    with pytest.raises(SistaError, match="already exists"):
        api.predict(shot, model="digits", out="rows.csv")
    assert Path("rows.csv").read_text() == "existing"
    api.predict(shot, model="digits", out="rows.csv", force=True)
    assert Path("rows.csv").read_text().startswith("path,label,confidence")


def test_eval_matches_classes_by_name(tmp_path):
    data = write_digits(tmp_path / "data", [3, 7], count=4)
    (data / "3/0.png").rename(data / "7/mislabeled.png")
    (data / "3/broken.png").touch()
    result = api.eval(data, model="digits", out="rows.jsonl")
    assert (result.images, result.unreadable, result.accuracy) == (8, 1, 7 / 8)
    assert result.class_accuracy == {"3": 1, "7": 4 / 5}
    assert [json.loads(line)["truth"] for line in Path("rows.jsonl").read_text().splitlines()] == [*"333377777"]
    (data / "3").rename(data / "three")
    with pytest.raises(SistaError, match="'three'"):
        api.eval(data, model="digits")


def test_model_is_required_unless_environment_sets_it(shot, monkeypatch):
    with pytest.raises(UsageError, match="`model`"):
        api.predict(shot)
    monkeypatch.setenv("SISTA_EDGE_MODEL", "digits")
    assert api.predict(shot).images == 1


def test_explicit_backend_or_device_is_used_or_fails(shot, bundle):
    edit_manifest(bundle, lambda manifest: manifest["files"].pop("classifier.onnx"))
    assert api.predict(shot, model=bundle).backend == "torch"
    with pytest.raises(BundleError, match="sista-edge export"):
        api.predict(shot, model=bundle, backend="onnxruntime")
    with pytest.raises(SistaError, match="cuda:99"):
        api.predict(shot, model="digits", device="cuda:99")


def test_graph_that_differs_from_manifest_is_rejected(shot, bundle):
    edit_manifest(bundle, lambda manifest: manifest["classifier"]["classes"].reverse())
    with pytest.raises(BundleError, match="other classes"):
        api.predict(shot, model=bundle, backend="onnxruntime")


def test_onnxruntime_telemetry_is_disabled(shot, tmp_path, monkeypatch):
    """With telemetry, ONNX Runtime writes a device ID and an upload queue under the home directory."""
    for name in ("ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME", "CI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    output, _ = start_python("-m", "sista_edge", "predict", shot, "--model=digits").communicate()
    assert shot.name in output and not list(tmp_path.iterdir())


def test_top_k_adds_columns_in_order_of_confidence(shot):
    (row,) = api.predict(shot, model="digits", top_k=99).predictions
    assert next(iter(row.top.items())) == (row.label, row.confidence) and len(row.top) == 10
    assert [*row.top.values()] == sorted(row.top.values(), reverse=True)
    assert sum(row.top.values()) == pytest.approx(1, abs=1e-4)
    api.predict(shot, model="digits", top_k=3, out="rows.csv")
    (cells,) = csv.DictReader(Path("rows.csv").read_text().splitlines())
    assert [cells[name] for name in ("label", "label_2", "label_3")] == [*row.top][:3]
