import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

from sista_edge import api
from sista_edge.errors import SistaError, UsageError
from sista_edge.export import classifier_export
from sista_edge.runtime.bundle.storage import BUILT_IN_DIRECTORY
from tests.helpers import QUICK, edit_manifest, inject_divergence, read_directory, write_digits

SOURCE_WEIGHTS = (BUILT_IN_DIRECTORY / "classifier.safetensors").read_bytes()


def adapt_briefly(shot, out, **options):
    return read_directory(api.adapt(shot, out=out, device="cpu", **QUICK, **options).out)


def test_seed_determines_every_byte(shot):
    state = torch.get_rng_state()
    first = adapt_briefly(shot, "a", seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(99)
    assert adapt_briefly(shot, "b", seed=1) == first
    assert adapt_briefly(shot, "c", seed=2)["classifier.safetensors"] != first["classifier.safetensors"]


@pytest.mark.accuracy
def test_adapting_again_starts_from_source_networks(shot, bundle):
    before = read_directory(bundle)
    again = adapt_briefly(shot, "again", model=bundle, prune="rewind")
    assert read_directory(bundle) == before
    assert again["classifier.safetensors"] == before["classifier.safetensors"]
    assert again["source_classifier.safetensors"] == SOURCE_WEIGHTS
    assert "generator.onnx" not in again


def test_pruning_modes_give_different_classifiers(shot):
    results = [adapt_briefly(shot, mode, prune=mode, export=False) for mode in ("none", "zero", "rewind")]
    assert len({result["classifier.safetensors"] for result in results}) == 3
    assert not any("classifier.onnx" in result for result in results)


@pytest.mark.parametrize("options", [{"prune": "rewind"}, {"method": "sista"}])
@pytest.mark.slow
def test_bfloat16_gives_float32_bundle_that_verifies(shot, options):
    fp32_files, bf16_files = (adapt_briefly(shot, name, precision=name, **options) for name in ("fp32", "bf16"))
    for name in ("classifier.safetensors", "target_generator.safetensors"):
        assert bf16_files[name] != fp32_files[name] and len(bf16_files[name]) == len(fp32_files[name])
    assert b"torch bf16" in bf16_files["manifest.json"] and api.verify(model="bf16").passed


def test_encoder_is_optional(shot, bundle):
    edit_manifest(bundle, lambda manifest: manifest["files"].pop("encoder.safetensors"))
    assert "encoder.safetensors" not in adapt_briefly(shot, "out", model=bundle)
    assert api.verify(model="out").passed


def test_mismatched_graph_writes_nothing(shot, monkeypatch):
    unadapted = (BUILT_IN_DIRECTORY / "classifier.onnx").read_bytes()
    monkeypatch.setattr(classifier_export, "export_classifier_graph", lambda classifier, precision: unadapted)
    with pytest.raises(SistaError, match="check fails"):
        adapt_briefly(shot, "out")
    assert not list(Path().iterdir())


def test_bundle_contains_no_local_path(adapted, shot):
    for content in read_directory(adapted).values():
        for path in (shot.parent, adapted.parent, BUILT_IN_DIRECTORY.parents[1], Path(torch.__file__).parent):
            assert bytes(path) not in content


@pytest.mark.parametrize(
    "options",
    [
        {"method": "x"},
        {"prune": "x"},
        {"device": "tpu"},
        {"samples": 2},
        {"steps": 0},
        {"seed": -1},
        {"method": "nrc"},
        {"target": "directory"},
        {"method": "noshot", "prune": "zero"},
        {"method": "bn", "epochs": 2},
        {"method": "dapl"},
        {"source_data": "directory", "method": "sista"},
        {"balanced": True},
    ],
)
def test_invalid_options_raise_usage_error(shot, options):
    with pytest.raises(UsageError):
        api.adapt(shot, **options)


@pytest.mark.slow
def test_shot_directory_equals_its_files(labeled):
    files = sorted((labeled / "3").iterdir())
    assert adapt_briefly(labeled / "3", "directory", export=False) == adapt_briefly(
        [*files, files[0]], "files", export=False
    )
    assert adapt_briefly(files[0], "one", export=False) != read_directory(Path("files"))


@pytest.mark.parametrize("level", [0, 128, 255])
def test_blank_shot_is_refused(shot, level):
    noise = np.random.default_rng(0).normal(0, 3, (480, 640, 3))
    Image.fromarray((level + noise).clip(0, 255).astype(np.uint8)).save("cap.png")
    with pytest.raises(SistaError, match=r"cap\.png is blank"):
        api.adapt([shot, "cap.png"])


def test_too_many_shots_and_too_few_targets_are_refused(labeled):
    with pytest.raises(SistaError, match="pass the directory as `target`"):
        api.adapt(write_digits(Path("many"), count=7))
    with pytest.raises(SistaError, match="NRC needs 8 images"):
        api.adapt(target=labeled / "3", method="nrc")


@pytest.mark.parametrize(
    ("method", "takes_target", "options"),
    [
        ("bn", True, {}),
        pytest.param("noshot", False, {"samples": 400, "epochs": 10}, marks=pytest.mark.slow),
        pytest.param("nrc", True, {}, marks=pytest.mark.slow),
    ],
)
def test_baseline_methods_gain_and_write_complete_bundles(false_color_digits, method, takes_target, options):
    result = api.adapt(method=method, target=false_color_digits if takes_target else None, device="cpu", **options)
    assert result.method == method and not result.kept_source
    before, after = (api.eval(false_color_digits, model=model).accuracy for model in ("digits", "adapted"))
    assert after > before + 0.1
    assert api.sample(model="adapted", out="samples", count=1).generator == "source"
    api.export(model="adapted", precision="int8", device="cpu")
    assert api.eval(false_color_digits, model="adapted", precision="int8").accuracy >= after - 0.02
    again = api.adapt(false_color_digits / "1/0.png", model="adapted", out="again", export=False, **QUICK)
    assert read_directory(again.out)["source_classifier.safetensors"] == SOURCE_WEIGHTS


@pytest.mark.accuracy
@pytest.mark.slow
def test_sista_gains(shot, false_color_digits):
    api.adapt(shot, method="sista", steps=100, samples=400, device="cpu")
    before, after = (api.eval(false_color_digits, model=model).accuracy for model in ("digits", "adapted"))
    assert after > before + 0.1


def test_source_domain_shot_keeps_source_classifier(labeled):
    result = api.adapt(labeled / "3/0.png", **QUICK | {"guard": True})
    assert result.kept_source and result.guard.estimate_before > 0.8
    assert read_directory(result.out)["classifier.safetensors"] == SOURCE_WEIGHTS
    assert api.verify(model=result.out).passed


@pytest.mark.slow
def test_guard_refuses_nrc_on_imbalanced_target_set():
    write_digits(Path("target"), digits=[3], count=270)
    write_digits(Path("target"), digits=[0, 1, 7], count=10)
    result = api.adapt(target="target", method="nrc", export=False)
    assert result.kept_source and "no clear gain on the target images" in result.guard.objection


def test_diverged_weights_are_never_written(shot, monkeypatch):
    inject_divergence(monkeypatch, "twins")
    options = QUICK | {"epochs": 10}
    with pytest.raises(SistaError, match="diverged"):
        api.adapt(shot, **options)
    result = api.adapt(shot, **options | {"guard": True})
    assert "not finite" in result.guard.objection
    assert read_directory(result.out)["classifier.safetensors"] == SOURCE_WEIGHTS


def test_report_is_self_contained_and_escapes_class_names(bundle, shot):
    edit_manifest(bundle, lambda manifest: manifest["classifier"]["classes"].__setitem__(0, "<script>x"))
    page = api.adapt(shot, model=bundle, export=False, **QUICK).report.read_text()
    assert "<script" not in page and "&lt;script&gt;x" in page and str(bundle.parent) not in page
    assert {source[:22] for source in re.findall(r'(?:src|href)="(.*?)"', page)} == {"data:image/png;base64,"}
    charts = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page, re.DOTALL)]
    *losses, balance, times = ([text.text for text in chart.findall("{*}text")] for chart in charts)
    assert [(loss[0], loss[-1]) for loss in losses[2:]] == [
        ("Fine-tuning the generator", "5 steps"),
        ("Adapting the classifier", "1 steps"),
    ]
    assert "After" in balance and "Sampling" in times


def test_weights_are_written_when_export_runs_out_of_memory(shot, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr("sista_edge.commands.adapt.export_verified_graph", raise_memory_error)
    with pytest.raises(api.SistaError, match="export --model night"):
        api.adapt(shot, out="night", **QUICK)
    assert api.inspect(model="night").adapted
