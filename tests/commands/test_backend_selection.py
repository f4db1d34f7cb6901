"""The backend and the precision in which `sample` and `adapt` run the generator."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sista_edge import api
from sista_edge.commands.backend_selection import resolve_adaptation_precision
from sista_edge.errors import UsageError
from sista_edge.options import SAMPLING_PRECISIONS, ExecutionConfig
from sista_edge.runtime.bundle.specs import GanSpec
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.system.torch_config import CPU
from tests.helpers import QUICK


def read_images(directory):
    return np.array([Image.open(path) for path in sorted(Path(directory).iterdir())], float)


@pytest.mark.parametrize("options", [{"count": 70}, {"latents": "z.npy"}])
def test_sample_matches_across_backends(adapted, options):
    np.save("z.npy", np.random.default_rng(0).normal(size=(3, 64)))
    for backend in ("torch", "onnxruntime"):
        result = api.sample(model=adapted, out=backend, backend=backend, device="cpu", **options)
        assert result.backend == backend
    expected = read_images("torch")
    assert np.abs(read_images("onnxruntime") - expected).mean() < 0.05 < expected.std()


# Adam, which twins uses, amplifies a rounding difference in one pixel.
@pytest.mark.parametrize(("method", "tolerance"), [("sista", 1e-3), ("twins", 1e-2)])
@pytest.mark.slow
def test_adapt_matches_across_backends(shot, method, tolerance):
    confidences = []
    for backend in ("torch", "onnxruntime"):
        result = api.adapt(shot, out=backend, method=method, backend=backend, device="cpu", export=False, **QUICK)
        assert result.backend == backend
        confidences.append(api.predict(shot, model=backend).predictions[0].confidence)
    assert confidences[0] == pytest.approx(confidences[1], abs=tolerance)


@pytest.mark.parametrize(
    ("architecture", "width", "requested", "backend", "has_bf16", "expected"),
    [
        ("resnet18", 8, "auto", "auto", True, "bf16"),
        ("convnet6", 512, "auto", "torch", True, "bf16"),
        ("convnet6", 8, "auto", "auto", True, "fp32"),
        ("resnet18", 512, "auto", "auto", False, "fp32"),
        ("resnet18", 512, "fp32", "auto", True, "fp32"),
        ("resnet18", 512, "auto", "onnxruntime", True, "fp32"),
        ("convnet6", 8, "bf16", "auto", False, "bf16"),
    ],
)
def test_auto_selects_bf16_only_for_large_networks(
    architecture, width, requested, backend, has_bf16, expected, monkeypatch
):
    monkeypatch.setattr("sista_edge.commands.backend_selection.has_bf16", lambda: has_bf16)
    digits = Bundle.open("digits")
    manifest = replace(
        digits.manifest,
        classifier=replace(digits.classifier, architecture=architecture),
        gan=GanSpec.create_tapered(32, width),
    )
    config = ExecutionConfig.parse(backend, "cpu", requested, SAMPLING_PRECISIONS)
    assert resolve_adaptation_precision(config, CPU, replace(digits, manifest=manifest)) == expected


def test_bf16_samples_are_within_one_level_of_fp32():
    for precision in ("fp32", "bf16"):
        result = api.sample(model="digits", out=precision, count=4, precision=precision, device="cpu")
        assert result.precision == precision
    assert 0 < np.abs(read_images("fp32") - read_images("bf16")).mean() < 1


def test_onnxruntime_rejects_bf16():
    with pytest.raises(UsageError, match="not bf16"):
        api.sample(model="digits", out="out", backend="onnxruntime", precision="bf16")
