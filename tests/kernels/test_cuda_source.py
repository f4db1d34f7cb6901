"""Tests of prune.cu that need no GPU: compilation by NVRTC, and emulation on the CPU."""

import ctypes
import re

import pytest
import torch

from sista_edge.errors import SistaError
from sista_edge.kernels.pruning import reference
from sista_edge.kernels.pruning.launch import (
    KERNEL_NAMES,
    ROW_STATE_BYTES,
    SOURCE_PATH,
    BufferAddresses,
    KernelParams,
    LaunchPlan,
)
from tests.kernels.cases import DTYPES, create_edge_case_rows, is_bit_identical, iter_prune_arguments
from tests.kernels.host_kernel import HostKernel

BARRIER_OFFSETS = [match.start() for match in re.finditer(r"__syncthreads\(\);", SOURCE_PATH.read_text())]


@pytest.fixture(scope="module")
def host_kernels(tmp_path_factory):
    build_directory = tmp_path_factory.mktemp("host")
    return {dtype: HostKernel(build_directory, torch.finfo(dtype).bits) for dtype in DTYPES}


@pytest.fixture
def cuda():
    pytest.importorskip("cuda.bindings")
    from sista_edge.kernels.pruning import cuda

    return cuda


@pytest.mark.parametrize("architecture", ["sm_87", "sm_90"])
@pytest.mark.parametrize("word_bits", [32, 16])
def test_nvrtc_compiles_every_kernel(cuda, architecture, word_bits):
    cubin = cuda.compile_cubin(architecture, word_bits)
    assert cubin.startswith(b"\x7fELF") and architecture.encode() in cubin
    assert all(f".text.{name}".encode() in cubin for name in KERNEL_NAMES)


def test_unknown_architecture_raises_one_line_error(cuda):
    with pytest.raises(SistaError, match=r"^NVRTC cannot compile for sm_1: [^\n]+$"):
        cuda.compile_cubin("sm_1", 32)


# One warp, an odd length, several warps, the longest single-block row, and the shortest tiled row.
@pytest.mark.parametrize(
    "shape", [(4, 4), (5, 7), (33, 31), pytest.param((128, 128), marks=pytest.mark.slow), (113, 145)]
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_emulated_kernel_matches_reference(host_kernels, dtype, shape):
    x = create_edge_case_rows(*shape, dtype)
    for index, arguments in enumerate(iter_prune_arguments(x)):
        actual = host_kernels[dtype].prune(x, *arguments, reverse=index % 4 in (1, 2), consume=index % 3 == 0)
        assert is_bit_identical(actual, reference.prune(x, *arguments))


@pytest.mark.parametrize("dtype", DTYPES)
def test_emulated_kernel_matches_reference_at_1024x1024(host_kernels, dtype):
    x, fill = torch.randn(2, 1, 1, 1024, 1024).to(dtype)
    assert is_bit_identical(host_kernels[dtype].prune(x, 20, fill), reference.prune(x, 20, fill))


def test_struct_sizes_match_between_python_and_cuda(host_kernels):
    library = host_kernels[torch.float32].library
    assert ctypes.c_uint.in_dll(library, "kernel_params_bytes").value == ctypes.sizeof(KernelParams)
    assert ctypes.c_uint.in_dll(library, "row_state_bytes").value == ROW_STATE_BYTES


def test_32_tiled_rows_launch_enough_threads_for_h100():
    resident_threads = 132 * 2048  # multiprocessors × threads per multiprocessor
    launches = list(LaunchPlan((1, 32, 1024, 1024), 4, rank=0).iter_launches(BufferAddresses(0, 0, 0, 0, 0)))
    data_passes = [launch for launch in launches if launch.kernel_name != "reset_rows"]
    assert len(data_passes) == 4
    assert all(launch.block_count * launch.threads_per_block >= 4 * resident_threads for launch in data_passes)


@pytest.mark.parametrize("barrier_offset", BARRIER_OFFSETS)
def test_emulation_detects_missing_barrier(tmp_path, barrier_offset):
    text = SOURCE_PATH.read_text()
    mutant = tmp_path / "mutant.cu"
    mutant.write_text(text[:barrier_offset] + text[barrier_offset:].replace("__syncthreads();", "", 1))
    kernel = HostKernel(tmp_path, 32, mutant)
    with pytest.raises(AssertionError):
        for x in (torch.randn(1, 2, 64, 64), torch.randn(1, 2, 160, 160)):
            for reverse in (False, True):
                assert is_bit_identical(kernel.prune(x, 50, reverse=reverse), reference.prune(x, 50))
