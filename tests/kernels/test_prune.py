import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from sista_edge.kernels.prune import prune
from sista_edge.kernels.pruning import reference
from tests.kernels.cases import DTYPES, create_edge_case_rows, is_bit_identical, iter_prune_arguments, prune_with_numpy


@pytest.mark.parametrize("implementation", [reference.prune, prune])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(4, 4), (5, 7), (32, 32), (160, 160)])
def test_result_matches_numpy_and_preserves_input(implementation, dtype, shape):
    x = create_edge_case_rows(*shape, dtype)
    original = x.clone()
    for arguments in iter_prune_arguments(x):
        assert is_bit_identical(implementation(x, *arguments), prune_with_numpy(x, *arguments))
    assert is_bit_identical(x, original)


@pytest.mark.parametrize("percentile", [0, 20, 33, 50, 100])
def test_mask_matches_numpy_percentile(percentile):
    x = torch.randn(2, 3, 16, 16)
    thresholds = np.percentile(x.double().numpy(), percentile, axis=(2, 3), keepdims=True)
    assert np.array_equal(prune(x, percentile) == 0, x.numpy() < thresholds)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(
    arrays(st.sampled_from([np.float32, np.float16]), array_shapes(min_dims=4, max_dims=4, max_side=6)),
    st.floats(0, 100),
)
def test_cpu_matches_reference_on_arbitrary_floats(values, percentile):
    x = torch.from_numpy(values)
    for formatted_x in (x, x.contiguous(memory_format=torch.channels_last)):
        assert is_bit_identical(prune(formatted_x, percentile), reference.prune(x, percentile))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 7), (160, 160)])
def test_consume_overwrites_input(layout, dtype, shape):
    x = create_edge_case_rows(*shape, dtype).repeat(1, 3, 1, 1).contiguous(memory_format=layout)
    for arguments in iter_prune_arguments(x):
        consumed = x.clone()
        actual = prune(consumed, *arguments, consume=True)
        assert is_bit_identical(actual, prune_with_numpy(x, *arguments)) and actual.data_ptr() == consumed.data_ptr()


def test_accepts_non_contiguous_arguments():
    x, fill = (torch.randn(3, 4, 8, 8).contiguous(memory_format=torch.channels_last) for _ in range(2))
    gate = torch.tensor([[True, False], [False, False], [True, True]])[:, 0]
    assert torch.equal(prune(x, 20, fill, gate), reference.prune(x, 20, fill, gate))


@pytest.mark.parametrize(
    ("overrides", "message_pattern"),
    [
        ({"x": torch.zeros(2, 4, 4)}, "x must"),
        ({"x": torch.zeros(2, 1, 4, 4).double()}, "x must"),
        ({"percentile": 101}, "percentile"),
        ({"percentile": float("nan")}, "percentile"),
        ({"fill": torch.zeros(1, 1, 4, 4)}, "fill must"),
        ({"gate": torch.ones(2)}, "gate must"),
    ],
)
def test_rejects_invalid_arguments(overrides, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        prune(**{"x": torch.zeros(2, 1, 4, 4), "percentile": 50} | overrides)


def test_bfloat16_matches_reference():
    x, fill = torch.randn(2, 2, 4, 8, 8).bfloat16()
    gate = torch.tensor([True, False])
    assert torch.equal(prune(x, 30, fill, gate), reference.prune(x, 30, fill, gate))
