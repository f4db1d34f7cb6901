"""prune.cu, compiled for the CPU with host_cuda.cpp and launched from a launch plan."""

import ctypes
import subprocess
from pathlib import Path

import torch

from sista_edge.kernels.pruning.launch import SOURCE_PATH, BufferAddresses, LaunchPlan, get_macro_options
from sista_edge.kernels.pruning.reference import compute_threshold_rank

GUARD_LENGTH = 64  # sentinel elements after each buffer, to detect out-of-bounds writes


class HostKernel:
    def __init__(self, build_directory, word_bits, source=SOURCE_PATH):
        library_path = build_directory / f"prune{word_bits}.so"
        shim_path = Path(__file__).with_name("host_cuda.cpp")
        # Without -fno-gnu-unique, separate builds would share their static variables.
        options = ["-O1", "-std=c++17", "-shared", "-fPIC", "-fno-gnu-unique", f'-DKERNEL_SOURCE="{source}"']
        subprocess.run(["g++", *options, *get_macro_options(word_bits), shim_path, "-o", library_path], check=True)
        self.library = ctypes.CDLL(str(library_path))
        self.library.launch.restype = ctypes.c_bool

    def prune(self, x, percentile, fill=None, gate=None, *, reverse=False, consume=False):
        plan = LaunchPlan(x.shape, x.element_size(), compute_threshold_rank(percentile, x[0, 0].numel()))
        gate = None if gate is None else gate.int()
        output = torch.full((x.numel() + GUARD_LENGTH,), 7, dtype=x.dtype)
        if consume:
            x = output[:-GUARD_LENGTH].view_as(x).copy_(x)
        workspace = torch.full((plan.workspace_bytes + GUARD_LENGTH,), 0xAB, dtype=torch.uint8)
        buffers = BufferAddresses.from_tensors(x, fill, gate, output, workspace)
        for name, block_count, thread_count, params in plan.iter_launches(buffers):
            kernel = getattr(self.library, name)
            succeeded = self.library.launch(kernel, block_count, thread_count, ctypes.byref(params), reverse)
            assert succeeded, f"deadlock or data race in {name}"
        assert (output[-GUARD_LENGTH:] == 7).all(), "wrote past output"
        assert (workspace[-GUARD_LENGTH:] == 0xAB).all(), "wrote past workspace"
        return output[:-GUARD_LENGTH].view_as(x)
