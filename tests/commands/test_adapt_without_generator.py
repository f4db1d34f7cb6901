"""`adapt` on a bundle that has only a classifier."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

from sista_edge import api
from sista_edge.errors import BundleError, SistaError, UsageError
from sista_edge.progress import Stage
from sista_edge.runtime.adapt import memory_estimate
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.data.domain_shifts import apply_false_color
from tests.helpers import QUICK, import_random_classifier, mark_slow, read_directory, write_digits

BRIEF = QUICK | {"steps": 2, "device": "cpu"}
UNEXPORTED = BRIEF | {"export": False}


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return import_random_classifier("test_resnet", 48, tmp_path_factory.mktemp("resnet"))


@pytest.fixture(scope="module")
def digit_classifier(tmp_path_factory):
    return api.import_(classifier="digits", out=tmp_path_factory.mktemp("digits") / "bundle").out


@pytest.fixture(scope="module")
def small_target_set(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("false-color"), count=10, shift=apply_false_color)


@pytest.mark.parametrize(
    ("architecture", "size"),
    [
        ("test_vit", 64),
        pytest.param("test_efficientnet", 45, marks=pytest.mark.slow),
        pytest.param("test_convnext", 64, marks=pytest.mark.slow),
        pytest.param("torchvision:mobilenet_v3_small", 168, marks=pytest.mark.slow),
    ],
)
def test_each_architecture_adapts_at_its_own_size(architecture, size, shot, labeled, tmp_path):
    model = import_random_classifier(architecture, size, tmp_path)
    options = BRIEF | {"steps": 1, "samples": 8}
    synthesized = api.adapt(shot, model=model, out="synthesized", export=False, **options)
    from_data = api.adapt(shot, model=model, source_data=labeled, out="from-data", **options)
    assert (synthesized.content, from_data.content) == ("synthesized", "source-data")
    assert from_data.verified
    for result in (synthesized, from_data):
        bundle = Bundle.open(result.out)
        assert bundle.is_adapted and bundle.classifier.preprocessing.size == size
        assert bundle.manifest.provenance[-1]["content"] == result.content
        assert result.content.description.replace("'", "&#x27;") in result.report.read_text()
        assert result.preview.is_file()


def test_adapter_bundle_exports_in_every_precision_and_adapts_again(resnet, shot, labeled):
    first = api.adapt(shot, model=resnet, **BRIEF)
    assert Bundle.open(first.out).classifier.adapter_widths
    api.export(model=first.out, precision="fp16")
    api.export(model=first.out, precision="int8", calibration=labeled)
    assert api.verify(model=first.out).passed
    again = api.adapt(shot, model=first.out, out="again", **UNEXPORTED)
    assert read_directory(again.out)["classifier.safetensors"] == read_directory(first.out)["classifier.safetensors"]


@pytest.mark.slow
def test_bfloat16_gives_a_float32_bundle_that_verifies(resnet, shot, labeled):
    for content, source_data in (("synthesized", None), ("source-data", labeled)):
        result = api.adapt(shot, model=resnet, source_data=source_data, precision="bf16", out=content, **BRIEF)
        assert result.verified and result.precision == "bf16"
        weights = load_weights(content, "").values()
        assert {weight.dtype for weight in weights if weight.is_floating_point()} == {torch.float32}


@pytest.mark.slow
def test_dapl_keeps_the_input_adapter(resnet, shot, labeled):
    api.adapt(shot, model=resnet, **UNEXPORTED)
    Path("source").mkdir()
    for digit in range(4):
        shutil.copytree(labeled / str(digit), f"source/{'ab'[digit % 2]}/{digit}")
    options = {"method": "twins-dapl", "epochs": 1, "guard": False, "export": False}
    result = api.adapt(target=labeled, model="adapted", source_data="source", out="chained", **options)
    assert result.pseudo_labels
    before, after = (load_weights(directory, "adapter.") for directory in ("adapted", "chained"))
    assert before and all(torch.equal(before[key], after[key]) for key in before)


def load_weights(directory, prefix):
    weights = load_file(Path(directory, "classifier.safetensors"))
    return {key: tensor for key, tensor in weights.items() if key.startswith(prefix)}


def test_synthesized_content_changes_only_the_batch_norm_statistics(resnet, shot):
    api.adapt(shot, model=resnet, **UNEXPORTED)
    expected, actual = (load_weights(directory, "network.") for directory in (resnet, "adapted"))
    changed_keys = [key for key in expected if not torch.equal(expected[key], actual[key])]
    assert {key.rpartition(".")[2] for key in changed_keys} == {"running_mean", "running_var"}


def test_source_images_do_not_enter_the_bundle(resnet, shot):
    """The images are pure green, which no test pattern, style of a gray shot or chart contains."""
    Path("source").mkdir()
    for index in range(8):
        Image.new("RGB", (48, 48), (0, 255, 0)).save(f"source/private-{index}.png")
    gray_shot = Image.open(shot).convert("L")
    result = api.adapt(gray_shot, model=resnet, source_data="source", **UNEXPORTED)
    preview = np.asarray(Image.open(result.preview)).astype(int)
    is_green = np.abs(preview - (0, 255, 0)).max(2) < 8
    assert is_green.mean() < 0.01
    assert not any(b"private-" in path.read_bytes() for path in result.out.iterdir())


@pytest.mark.parametrize("content", ["synthesized", *mark_slow("source-data")])
def test_one_shot_gains_on_false_color(digit_classifier, shot, labeled, small_target_set, content):
    source_data = labeled if content == "source-data" else None
    options = {"samples": 64, "epochs": 45, "steps": 30, "export": False, "device": "cpu"}
    result = api.adapt(shot, model=digit_classifier, source_data=source_data, **options)
    assert not result.kept_source
    before, after = (api.eval(small_target_set, model=model).accuracy for model in ("digits", result.out))
    assert after > before + 0.1


def test_source_domain_shot_keeps_the_source_classifier(digit_classifier, labeled):
    result = api.adapt(labeled / "3/0.png", model=digit_classifier, source_data=labeled, export=False)
    assert result.kept_source and "no difference" in result.guard.objection and result.style == ()


def test_refused_result_leaves_the_adapted_classifier_that_was_given(digit_classifier, shot, labeled):
    first = api.adapt(shot, model=digit_classifier, source_data=labeled, **UNEXPORTED)
    second = api.adapt(labeled / "3/0.png", model=first.out, source_data=labeled, out="second", export=False)
    assert second.unchanged and not second.kept_source
    assert read_directory(second.out)["classifier.safetensors"] == read_directory(first.out)["classifier.safetensors"]


def test_shot_statistics_alone_do_not_replace_an_adapted_classifier(resnet, shot):
    """With the same seed, the first stage repeats the adapter that the bundle has, and is refused."""
    first = api.adapt(shot, model=resnet, **UNEXPORTED)
    stages = set()
    options = UNEXPORTED | {"guard": True, "progress": lambda stage, *_: stages.add(stage)}
    second = api.adapt(shot, model=first.out, out="second", **options)
    assert second.unchanged and Stage.ADAPT_STATISTICS.value not in stages


def test_validation_reports_the_accuracies_that_eval_measures(digit_classifier, shot, labeled, small_target_set):
    options = UNEXPORTED | {"source_data": labeled, "epochs": 10}
    guard = api.adapt(shot, model=digit_classifier, validation=small_target_set, **options).guard
    before, after = (api.eval(small_target_set, model=model).accuracy for model in ("digits", "adapted"))
    assert (guard.evidence, guard.estimate_before, guard.estimate_after) == ("labels", before, after)


@pytest.mark.parametrize(("method", "has_shot"), [("bn", True), ("noshot", True), ("noshot", False)])
def test_baselines_need_no_generator(resnet, shot, method, has_shot):
    options = UNEXPORTED | {"epochs": None}
    result = api.adapt(shot if has_shot else (), model=resnet, method=method, **options)
    assert result.method == method and Bundle.open(result.out).is_adapted


@pytest.mark.parametrize("source_kind", ["unlabeled", *mark_slow("none", "labeled")])
def test_default_target_method_needs_no_generator(digit_classifier, labeled, small_target_set, source_kind):
    Path("flat").mkdir()
    for index, path in enumerate(labeled.glob("*/*")):
        shutil.copy(path, f"flat/{index}.png")
    source_data = {"none": None, "unlabeled": "flat", "labeled": labeled}[source_kind]
    options = UNEXPORTED | {"samples": 64, "steps": 20 if source_data is None else 1}
    result = api.adapt(target=small_target_set, model=digit_classifier, source_data=source_data, **options)
    assert result.method == "twins-dapl" and result.pseudo_labels
    assert any("the classifier labeled" in note for note in result.notes) == (source_kind == "unlabeled")


def test_source_data_takes_precedence_over_the_generator(shot, labeled):
    result = api.adapt(shot, model="digits", source_data=labeled, **UNEXPORTED)
    bundle = Bundle.open(result.out)
    assert result.content == "source-data"
    assert bundle.has_file("generator.safetensors") and not bundle.has_file("target_generator.safetensors")


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"method": "sista"}, BundleError, "has no generator.*sista"),
        ({"prune": "zero"}, UsageError, "`prune` has no effect .* no generator"),
        ({"validation": "missing"}, SistaError, "missing does not exist"),
        ({"source_data": "missing"}, SistaError, "missing does not exist"),
        ({"source_data": "."}, SistaError, "needs 8 readable images or more, and . has 0"),
    ],
)
def test_invalid_options_name_the_cause(resnet, shot, options, error_type, message):
    with pytest.raises(error_type, match=message):
        api.adapt(shot, model=resnet, **options)


def test_empty_source_data_is_refused_with_a_generator(labeled):
    Path("empty").mkdir()
    with pytest.raises(SistaError, match="needs 8 readable images"):
        api.adapt(target=labeled, model="digits", source_data="empty")


def test_memory_is_checked_before_synthesis(resnet, shot, monkeypatch):
    stages = []
    monkeypatch.setattr(memory_estimate, "get_available_bytes", lambda device: 100_000_000)
    with pytest.raises(SistaError, match=r"GB of memory.*a smaller classifier"):
        api.adapt(shot, model=resnet, progress=lambda stage, *_: stages.append(stage))
    assert Stage.SYNTHESIZE_CONTENT.value not in stages


def save_hub_directory(directory):
    network = timm.create_model("test_resnet", num_classes=2)
    network.pretrained_cfg["input_size"] = (3, 48, 48)
    timm.models._hub.save_for_hf(network, directory, safe_serialization=True)
    config_path = Path(directory, "config.json")
    config = json.loads(config_path.read_text()) | {"label_names": ["cat", "dog"]}
    config.pop("model_args", None)
    config_path.write_text(json.dumps(config))


def test_model_option_takes_a_published_classifier(shot):
    save_hub_directory("published")
    result = api.adapt(shot, model="published", **UNEXPORTED)
    assert result.model == "published"
    assert [record["command"] for record in api.inspect(model=result.out).lineage] == ["import", "adapt"]
    first = api.predict(shot, model="published", device="cpu")
    assert first.backend == "onnxruntime" and first.predictions[0].label in ("cat", "dog")
    (weights_path,) = Path(os.environ["SISTA_EDGE_CACHE"]).glob("models/*/classifier.safetensors")
    weights_path.write_bytes(b"")
    assert api.predict(shot, model="published", backend="torch").images == 1
    save_hub_directory("published")  # new random weights
    second = api.predict(shot, model="published", backend="torch")
    assert second.predictions[0].confidence != pytest.approx(first.predictions[0].confidence, abs=1e-5)


def test_mistyped_local_path_is_not_downloaded(shot, monkeypatch):
    monkeypatch.setattr("sista_edge.runtime.importers.hub.hf_hub_download", lambda *_, **__: pytest.fail("download"))
    Path("runs").mkdir()
    with pytest.raises(BundleError, match="no bundle at runs/night"):
        api.adapt(shot, model="runs/night")


def test_checkpoint_as_model_points_to_import(shot):
    Path("last.pt").touch()
    with pytest.raises(BundleError, match=r"import --classifier last\.pt"):
        api.adapt(shot, model="last.pt")


@pytest.mark.slow
def test_bench_times_the_stages_and_caches_nothing(resnet):
    result = api.bench(model=resnet, backend="torch", device="cpu")
    synthesis = next(stage for stage in result.stages if stage.stage == Stage.SYNTHESIZE_CONTENT.value)
    assert synthesis.units < synthesis.full_units
    assert not Path(os.environ["SISTA_EDGE_CACHE"], "content").exists()
