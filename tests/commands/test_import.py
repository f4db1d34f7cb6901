"""Importing partial bundles, and adapting imported networks."""

import json
from pathlib import Path

import pytest
import timm
import torch

from sista_edge import api
from sista_edge.errors import BundleError, SistaError, UsageError
from sista_edge.runtime.bundle.manifest import SOURCE_GAN
from sista_edge.runtime.bundle.storage import BUILT_IN_DIRECTORY, Bundle
from sista_edge.runtime.data.domain_shifts import apply_false_color
from tests.helpers import QUICK, read_directory, start_python, write_digits

BUILT_IN_FILES = read_directory(BUILT_IN_DIRECTORY)


@pytest.fixture(scope="module")
def classifier_only(tmp_path_factory):
    return api.import_(classifier="digits", out=tmp_path_factory.mktemp("partial") / "classifier").out


@pytest.fixture(scope="module")
def generator_only(tmp_path_factory):
    return api.import_(generator="digits", out=tmp_path_factory.mktemp("partial") / "generator").out


def test_missing_network_error_suggests_a_command(classifier_only, generator_only, shot, labeled):
    for command in (
        lambda: api.adapt(shot, model=classifier_only, method="sista"),
        lambda: api.sample(model=classifier_only, out="out"),
    ):
        with pytest.raises(BundleError, match=r"no generator.*import --model \S+ --generator FILE"):
            command()
    for command in (
        lambda: api.adapt(shot, model=generator_only),
        lambda: api.predict(shot, model=generator_only),
        lambda: api.eval(labeled, model=generator_only),
        lambda: api.export(model=generator_only, precision="fp16"),
        lambda: api.verify(model=generator_only),
    ):
        with pytest.raises(BundleError, match=r"no classifier.*train DATA --generator"):
            command()


def test_partial_bundle_exports_and_verifies(classifier_only, generator_only, labeled):
    with pytest.raises(UsageError, match="calibration"):
        api.export(model=classifier_only, precision="int8")
    api.export(model=classifier_only, out="int8", precision="int8", calibration=labeled)
    assert api.eval(labeled, model="int8", precision="int8").accuracy > 0.9
    api.export(model=generator_only, out="generator")
    for model, subject in (("int8", "logits"), ("generator", "generator")):
        result = api.verify(model=model)
        assert result.passed and subject in {check.subject for check in result.checks}


@pytest.mark.slow
def test_cli_merges_partial_bundles(classifier_only, generator_only):
    options = ["--model", classifier_only, "--generator", generator_only, "--out", "merged", "--json"]
    stdout, stderr = start_python("-m", "sista_edge", "import", *options).communicate()
    assert json.loads(stdout)["encoder"] == "trained", stderr
    assert all(
        read_directory(Path("merged"))[name] == BUILT_IN_FILES[name] for name in ("classifier.safetensors", *SOURCE_GAN)
    )
    assert str(classifier_only.parent) not in Path("merged/manifest.json").read_text()


@pytest.mark.slow
def test_dapl_with_source_data_needs_no_generator(classifier_only, labeled):
    target = write_digits(Path("target"), count=10, shift=apply_false_color)
    result = api.adapt(target=target, source_data=labeled, model=classifier_only, method="dapl", epochs=4)
    assert result.content == "source-data" and not result.unchanged
    assert api.eval(target, model=result.out).accuracy > api.eval(target, model="digits").accuracy


def test_adapted_bundle_imports_as_its_source_networks(adapted):
    result = api.import_(model=adapted, generator="digits", out="bundle", export=False)
    assert "is adapted" in result.notes[0] and not Bundle.open("bundle").is_adapted
    assert read_directory(result.out)["classifier.safetensors"] == BUILT_IN_FILES["classifier.safetensors"]


def test_output_cannot_overwrite_source_bundle(classifier_only):
    with pytest.raises(SistaError, match="source bundle"):
        api.import_(model=classifier_only, generator="digits", out=classifier_only, force=True)


@pytest.mark.parametrize("options", [{}, {"generator": "digits", "size": 64}, {"classifier": "resnet18", "arch": "x"}])
def test_missing_or_inapplicable_options_are_rejected(options):
    with pytest.raises(UsageError):
        api.import_(out="bundle", **options)


@pytest.mark.slow
def test_transformer_with_input_larger_than_generator_adapts(shot):
    torch.save(timm.create_model("test_vit", num_classes=2, img_size=48).state_dict(), "vit.pt")
    api.import_(classifier="vit.pt", arch="test_vit", classes="a,b", size=48, generator="digits", out="vit")
    for method in ("twins", "sista"):
        result = api.adapt(shot, model="vit", method=method, out=method, **QUICK)
        assert result.verified and Bundle.open(method).is_adapted
    with pytest.raises(SistaError, match="no batch norm"):
        api.adapt(shot, model="vit", method="bn")


def test_cli_renders_parameters_as_flags():
    torch.save(timm.create_model("test_resnet", num_classes=2).state_dict(), "weights.pt")
    process = start_python("-m", "sista_edge", "import", "--classifier", "weights.pt", "--out", "bundle")
    _, stderr = process.communicate()
    assert process.returncode == 2
    assert "--arch resnet50 and --classes cat,dog" in stderr
