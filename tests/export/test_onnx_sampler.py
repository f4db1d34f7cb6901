import pytest
import torch

from sista_edge.errors import BackendError
from sista_edge.export.onnx_sampler import open_onnx_sampler
from sista_edge.export.verification.generator import verify_compiled_sampler
from sista_edge.options import Precision, PruneMode
from sista_edge.runtime.bundle.specs import Pruning
from tests.export.samplers import SPEC, create_random_generator, create_random_sampler


@pytest.mark.parametrize(
    ("mode", "precision"),
    [
        pytest.param(PruneMode.NONE, Precision.FP32, marks=pytest.mark.slow),
        (PruneMode.ZERO, Precision.FP32),
        (PruneMode.REWIND, Precision.FP16),
    ],
)
def test_graph_accepts_weights_of_another_target(mode, precision):
    compiled = open_onnx_sampler(create_random_sampler(mode), precision, None)
    retargeted = compiled.with_target(create_random_generator())
    assert retargeted.program is compiled.program
    checks = list(verify_compiled_sampler(retargeted))
    assert all(check.passed for check in checks)
    assert checks[-1].batch_size > SPEC.batch_size

    retargeted.weights = compiled.weights
    assert not any(check.passed for check in verify_compiled_sampler(retargeted))


def test_fp16_tolerance_detects_missing_pruning():
    compiled = open_onnx_sampler(create_random_sampler(PruneMode.NONE), Precision.FP16, None)
    compiled.pruning = Pruning(PruneMode.REWIND, 20, 3)
    assert {check.subject for check in verify_compiled_sampler(compiled) if not check.passed} == {"generator"}


def test_overflow_raises():
    sampler = create_random_sampler()
    compiled = open_onnx_sampler(sampler, Precision.FP16, None)
    compiled.weights["target.layers.6.bias"] = sampler.target.layers[6].bias + torch.inf
    with pytest.raises(BackendError, match="overflows"):
        compiled(sampler.sample_latents(1), sampler.sample_gates(1))
