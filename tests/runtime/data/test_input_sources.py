import csv
import functools
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from sista_edge import api
from sista_edge.cli import app
from sista_edge.errors import SistaError, UsageError
from tests.helpers import QUICK

predict = functools.partial(api.predict, model="digits")


def predict_labels_and_confidences(sources, **options):
    return [(row.label, row.confidence) for row in predict(sources, **options).predictions]


def test_pil_images_and_arrays_match_file_prediction(shot):
    rgb = np.asarray(Image.open(shot))
    for source in (Image.open(shot), rgb, rgb[None], iter([rgb]), rgb.astype(np.uint16) * 257):
        assert predict_labels_and_confidences(source) == predict_labels_and_confidences(shot)
    assert predict_labels_and_confidences(rgb[..., ::-1]) != predict_labels_and_confidences(shot)
    for invalid_array in (rgb / 255, rgb.transpose(2, 0, 1)):
        assert "H×W×3 for RGB" in predict(invalid_array).first_error


def test_12_bit_shot_stores_camera_range_in_bundle(shot):
    rgb = np.asarray(Image.open(shot))
    cv2.imwrite("deep.png", rgb[..., ::-1].astype(np.uint16) * 16)
    assert "ambiguous" in predict("deep.png").first_error
    assert predict_labels_and_confidences("deep.png", camera_range=12) == predict_labels_and_confidences(shot)
    assert "12-bit" in api.adapt("deep.png", out="deep", **QUICK).notes[0]
    api.adapt(rgb, out="plain", **QUICK)
    for model in ("deep", "deep/classifier.onnx"):
        assert predict_labels_and_confidences(["deep.png", shot], model=model) == predict_labels_and_confidences(
            [shot, shot], model="plain"
        )
    with pytest.raises(SistaError, match=r"ambiguous.*`camera_range`"):
        api.adapt(rgb.astype(np.uint16) * 3, **QUICK)


def test_patterns_match_each_image_once(labeled, shot):
    shutil.copytree(labeled, "set")
    for name in ("set/3/Thumbs.db", "set/3/.hidden.png", "[1].png"):
        shutil.copy(shot, name)
    expected_counts = {"set/**": 30, "set/*": 30, "set/[34]/*": 6, "[1].png": 1}
    assert {pattern: predict(pattern).images for pattern in expected_counts} == expected_counts
    assert "does not exist" in predict("*.jpg").first_error


def test_paths_are_read_from_stdin(shot):
    shutil.copy(shot, "ä b.png")
    result = CliRunner().invoke(app, ["predict", "-", "--model=digits"], f"\ufeffä b.png\r\n\r\n{shot}".encode())
    assert [row["path"] for row in csv.DictReader(result.stdout.splitlines())] == ["ä b.png", str(shot)]


def test_shards_are_independent_of_root_directory(shot):
    Path("here").mkdir()
    for number in range(24):
        shutil.copy(shot, f"here/{number}.png")
    shutil.copytree("here", "there")

    def predict_file_names(directory, shard):
        return [Path(row.path).name for row in predict(directory, shard=shard).predictions]

    shards = [predict_file_names("here", f"{number}/3") for number in (1, 2, 3)]
    assert all(shards) and sorted(name for shard in shards for name in shard) == sorted(
        predict_file_names("here", None)
    )
    assert shards == [predict_file_names("there", f"{number}/3") for number in (1, 2, 0)]
    with pytest.raises(UsageError, match="`shard`"):
        predict("here", shard="4/3")


def test_invalid_path_or_deleted_directory_yields_one_error_row(labeled):
    shutil.copytree(labeled, "set")

    def delete_directory(*_):
        shutil.rmtree("set/9", ignore_errors=True)

    result = predict(["x" * 300 + ".mp4", "a\0b", "set"], batch_size=1, progress=delete_directory)
    assert (result.images, result.unreadable) == (27, 3)


def test_annotation_preserves_subdirectories_and_existing_files(labeled, shot):
    predict([labeled, shot, shot], annotate="copies", top_k=2)
    assert len(list(Path("copies").glob("*/*.jpg"))) == 30 and Path("copies/shot-2.jpg").exists()
    with pytest.raises(SistaError, match="`annotate`"):
        predict(shot, annotate="copies")
    assert predict("copies", annotate="copies/9/again", batch_size=1).images == 32
