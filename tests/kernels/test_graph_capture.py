"""The operators under the ONNX exporter. Each graph is exported with 2 images and runs with 3."""

import onnxruntime
import pytest
import torch
from torch import nn

from sista_edge.kernels.convolution import dispatch
from sista_edge.kernels.convolution.matmul import get_cached_transform, is_eager_cpu
from sista_edge.kernels.pruning import reference
from tests.kernels.cases import is_bit_identical, prune_with_numpy


class EagerModeIndicator(nn.Module):
    def forward(self, x):
        return x + (1 if is_eager_cpu(x) else 2)


class FrozenConvolutions(nn.Module):
    """Wide enough that eager mode uses Winograd's algorithm, the matmul path and the transform cache."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(128, 128, 3, 3) / 34, requires_grad=False)

    def forward(self, x):
        x = dispatch.convolve_transposed_3x3(dispatch.convolve_3x3(x, self.weight), self.weight)
        return x + get_cached_transform(self.weight, torch.mean)


class ReferencePruning(nn.Module):
    def forward(self, x, fill=None, gate=None):
        return reference.prune(x, 30, fill, gate)


def run_exported(module, inputs):
    names = [f"input_{index}" for index in range(len(inputs))]
    shapes = [{0: torch.export.Dim.DYNAMIC}] * len(inputs)
    examples = tuple(tensor[:2].clone() for tensor in inputs)
    torch.onnx.export(module.eval(), examples, "graph.onnx", input_names=names, dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession("graph.onnx", providers=["CPUExecutionProvider"])
    (output,) = session.run(None, {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)})
    return torch.from_numpy(output)


def test_is_eager_cpu_is_false_only_during_export():
    module = EagerModeIndicator()
    assert run_exported(module, [torch.zeros(3)]).tolist() == [2, 2, 2]
    assert module(torch.zeros(3)).tolist() == [1, 1, 1]


def test_exported_convolutions_match_eager_mode(monkeypatch):
    monkeypatch.setattr(dispatch, "has_slow_matmul", lambda: False)
    module = FrozenConvolutions()
    x = torch.randn(3, 128, 32, 32)
    expected = module(x)
    torch.testing.assert_close(run_exported(module, [x]), expected, rtol=0, atol=1e-3)
    assert torch.equal(module(x), expected), "the export has modified the transform cache"


@pytest.mark.parametrize("input_count", [1, 3], ids=["zero", "gated rewind"])
def test_exported_reference_matches_numpy(input_count):
    x = (4 * torch.randn(3, 4, 5, 7)).round() + 0.5  # with ties
    inputs = [x, torch.randn_like(x), torch.tensor([True, False, True])][:input_count]
    actual = run_exported(ReferencePruning(), inputs)
    assert is_bit_identical(actual, prune_with_numpy(x, 30, *inputs[1:]))
