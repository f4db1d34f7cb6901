import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from sista_edge import api
from sista_edge.errors import SistaError, UsageError
from sista_edge.runtime.adapt.learners import dapl
from sista_edge.runtime.bundle.storage import BUILT_IN_DIRECTORY, Bundle
from sista_edge.runtime.bundle.weights import load_classifier, serialize_network
from sista_edge.runtime.system.torch_config import CPU
from tests.helpers import (
    QUICK,
    edit_manifest,
    inject_divergence,
    read_directory,
    replace_file,
    shorten_style_fitting,
    write_digits,
)

SOURCE_WEIGHTS = (BUILT_IN_DIRECTORY / "classifier.safetensors").read_bytes()
BRIEF = {"method": "dapl", "epochs": 2, "export": False, "device": "cpu"}


@pytest.fixture(scope="module")
def dapl_run(tmp_path_factory, false_color_digits):
    """DAPL on replayed source images, and the stages that it reported."""
    out = tmp_path_factory.mktemp("dapl") / "out"
    stages = set()
    options = {"samples": 400, "epochs": 6, "progress": lambda stage, done, total: stages.add(stage)}
    with pytest.MonkeyPatch.context() as monkeypatch:
        shorten_style_fitting(monkeypatch)  # in this method, the style model serves only the guard
        return api.adapt(target=false_color_digits, method="dapl", out=out, device="cpu", **options), stages


@pytest.mark.accuracy
def test_dapl_gains_and_runs_on_every_backend(dapl_run, false_color_digits):
    model = shutil.copytree(dapl_run[0].out, "copy")
    accuracy = api.eval(false_color_digits, model=model, backend="torch").accuracy
    assert accuracy > api.eval(false_color_digits, model="digits").accuracy + 0.1
    assert Bundle.open(model).manifest.classifier.mixture_size
    for precision in ("fp32", "fp16", "int8"):
        api.export(model=model, precision=precision, device="cpu")
        actual = api.eval(false_color_digits, model=model, backend="onnxruntime", precision=precision)
        assert actual.accuracy == pytest.approx(accuracy, abs=0.02)
    assert api.verify(model=model).passed


def test_progress_and_manifest_count_each_filter(dapl_run):
    result, stages = dapl_run
    record = json.loads((result.out / "manifest.json").read_text())["provenance"][-1]
    assert record["pseudo_labels"] == list(result.pseudo_labels) and len(result.pseudo_labels) == 6
    first = result.pseudo_labels[0]
    last = result.pseudo_labels[-1]
    assert list(last) == ["seen", "scheduled", "confident", "conforming", "consistent"]
    assert 0 < first["consistent"] < last["consistent"] <= last["scheduled"] == last["seen"] == 200
    assert any(stage.endswith(f"{last['conforming']} conforming, {last['consistent']} consistent") for stage in stages)


@pytest.mark.slow
def test_dapl_bundle_can_be_adapted_again(dapl_run, false_color_digits, labeled, shot):
    model = dapl_run[0].out
    again = api.adapt(target=false_color_digits, source_data=labeled, model=model, out="again", **BRIEF)
    assert (
        api.eval(false_color_digits, model=again.out).accuracy
        >= api.eval(false_color_digits, model=model).accuracy - 0.05
    )
    restarted = api.adapt(shot, model=model, out="restarted", **QUICK)
    assert Bundle.open(restarted.out).manifest.classifier.mixture_size is None
    assert read_directory(restarted.out)["source_classifier.safetensors"] == SOURCE_WEIGHTS


def test_default_continues_from_adapted_bundle(adapted, false_color_digits, labeled):
    with pytest.raises(UsageError, match="on an adapted bundle"):
        api.adapt(target=false_color_digits, model=adapted, steps=5)
    result = api.adapt(target=false_color_digits, source_data=labeled, model=adapted, epochs=1, guard=False)
    assert result.method == "twins-dapl" and result.pseudo_labels
    assert (
        read_directory(result.out)["target_generator.safetensors"]
        == read_directory(adapted)["target_generator.safetensors"]
    )
    continued, one_shot, source = (
        load_classifier(Bundle.open(model), CPU).network.features[0].conv.weight
        for model in (result.out, adapted, "digits")
    )
    assert (continued - one_shot).norm() < (continued - source).norm()


@pytest.mark.accuracy
@pytest.mark.slow
def test_default_method_gains(false_color_digits):
    result = api.adapt(target=false_color_digits, steps=20, samples=800, epochs=4, device="cpu")
    assert result.pseudo_labels and not result.guard.objection
    assert api.eval(false_color_digits, model=result.out).accuracy > 0.9


@pytest.mark.slow
def test_imbalanced_set_stays_imbalanced_and_absent_classes_survive(labeled):
    write_digits(Path("target"), digits=[3], count=180)
    write_digits(Path("target"), digits=[0, 7], count=10)
    result = api.adapt(target="target", samples=400, **BRIEF | {"epochs": 8}, guard=False)
    assert "1, 2, 4" in result.notes[0]
    assert api.eval("target", model=result.out).accuracy > 0.98
    assert api.eval(labeled, model=result.out).accuracy > 0.9


def test_too_few_images_skip_dapl_with_note(labeled):
    result = api.adapt(target=labeled / "3", samples=200, **BRIEF)
    assert result.kept_source and "needs 100 images, and there are 3" in result.notes[0]
    assert read_directory(result.out)["classifier.safetensors"] == SOURCE_WEIGHTS


@pytest.mark.slow
def test_large_set_is_labeled_in_windows(false_color_digits, labeled, monkeypatch):
    monkeypatch.setattr(dapl, "MIN_WINDOW_SIZE", 10)
    result = api.adapt(target=false_color_digits, source_data=labeled, **BRIEF | {"epochs": 4})
    assert [counts["seen"] for counts in result.pseudo_labels] == [80] * 4
    assert 20 < result.pseudo_labels[-1]["consistent"] <= 40  # the other half is new


def test_guard_keeps_initial_classifier_of_continuation(adapted, false_color_digits, labeled, monkeypatch):
    inject_divergence(monkeypatch, "dapl")
    result = api.adapt(target=false_color_digits, source_data=labeled, model=adapted, **BRIEF)
    assert result.unchanged and not result.kept_source and result.guard.objection
    assert read_directory(result.out)["classifier.safetensors"] == read_directory(adapted)["classifier.safetensors"]


def test_truncated_file_is_skipped_and_reported(false_color_digits, labeled):
    target = shutil.copytree(false_color_digits, Path("target"))
    (target / "truncated.png").write_bytes((target / "1/0.png").read_bytes()[:100])
    result = api.adapt(target=target, source_data=labeled, **BRIEF)
    assert (result.images, result.unreadable) == (200, 1) and "truncated.png" in result.first_error
    assert sorted(path.name for path in Path().iterdir()) == [
        "adapted",
        "adapted.preview.png",
        "adapted.report.html",
        "target",
    ]


def test_blank_target_set_is_refused():
    Path("dark").mkdir()
    Image.new("RGB", (40, 40)).save("dark/0.png")
    with pytest.raises(SistaError, match="Every image in dark is blank"):
        api.adapt(target="dark")


def test_source_data_classes_must_match_model(false_color_digits, labeled):
    data = shutil.copytree(labeled, Path("data"))
    (data / "4").rename(data / "four")
    with pytest.raises(SistaError, match="'four', which the model does not know"):
        api.adapt(target=false_color_digits, source_data=data)
    shutil.rmtree(data / "four")
    with pytest.raises(SistaError, match="no readable image of the class '4'"):
        api.adapt(target=false_color_digits, source_data=data)


def test_dapl_is_skipped_if_generator_lacks_class(false_color_digits):
    model = shutil.copytree(BUILT_IN_DIRECTORY, Path("model"))
    source = load_classifier(Bundle.open("digits"), CPU)
    source.network.head.bias[4] -= 100
    replace_file(model, "classifier.safetensors", serialize_network(source))
    result = api.adapt(target=false_color_digits, model=model, samples=200, **BRIEF)
    assert result.unchanged and "it would forget 4," in result.notes[0]


@pytest.mark.slow
def test_twins_result_is_kept_if_guard_refuses_dapl(false_color_digits, labeled, monkeypatch):
    inject_divergence(monkeypatch, "dapl")
    result = api.adapt(target=false_color_digits, source_data=labeled, steps=5, samples=400, epochs=1)
    assert "undid DAPL" in result.notes[0] and not result.unchanged and not result.guard.objection
    assert Bundle.open(result.out).manifest.classifier.mixture_size is None


def test_bundle_inside_target_directory_is_ignored(labeled):
    target = shutil.copytree(labeled, Path("target"))
    options = {"source_data": labeled, "method": "bn", "steps": 1, "export": False}
    assert [api.adapt(target=target, out=target / name, **options).images for name in "ab"] == [30, 30]


@pytest.mark.slow
def test_class_counts_are_optional(false_color_digits):
    model = shutil.copytree(BUILT_IN_DIRECTORY, Path("model"))
    edit_manifest(model, lambda manifest: manifest["classifier"].pop("class_counts"))
    assert api.adapt(target=false_color_digits, model=model, samples=200, **BRIEF).pseudo_labels
