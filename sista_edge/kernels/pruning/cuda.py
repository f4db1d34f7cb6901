"""Compiles prune.cu with NVRTC, in memory, and launches it for PyTorch and for the TensorRT plugin."""

import ctypes
from functools import cache
from typing import Any

from sista_edge.errors import DOCTOR_HINT, BackendError
from sista_edge.kernels.hardware.driver import check_result, driver, nvrtc, use_primary_context
from sista_edge.kernels.hardware.gpus import find_driver
from sista_edge.kernels.pruning.launch import KERNEL_NAMES, SOURCE_PATH, BufferAddresses, LaunchPlan, get_macro_options


def launch_kernels(plan: LaunchPlan, buffers: BufferAddresses, device_index: int, stream: int) -> None:
    """Enqueue the kernels of `plan` on `stream`, without synchronizing."""
    with use_primary_context(device_index):
        functions = _load_kernels(device_index, plan.word_bits)
        for launch in plan.iter_launches(buffers):
            function = functions[launch.kernel_name]
            dimensions = (launch.block_count, 1, 1, launch.threads_per_block, 1, 1)  # of the grid, then of a block
            pointers = (ctypes.c_void_p * 1)(ctypes.addressof(launch.params))
            address = ctypes.addressof(pointers)
            # The two zeros request no dynamic shared memory and no extra options.
            check_result(driver.cuLaunchKernel(function, *dimensions, 0, driver.CUstream(stream), address, 0))


def compile_cubin(architecture: str, word_bits: int) -> bytes:
    """Compile prune.cu for `architecture`, such as sm_87, and floats of `word_bits` bits. Needs no GPU."""
    options = [f"--gpu-architecture={architecture}", "--std=c++17", *get_macro_options(word_bits)]
    source = SOURCE_PATH.read_bytes()
    try:
        program = check_result(nvrtc.nvrtcCreateProgram(source, SOURCE_PATH.name.encode(), 0, [], []))
    except RuntimeError as error:  # the bindings load the library at their first call
        raise BackendError(f"cuda-bindings finds no NVRTC of its own CUDA version. {DOCTOR_HINT}") from error
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(check_result(nvrtc.nvrtcGetProgramLogSize(program)))
            check_result(nvrtc.nvrtcGetProgramLog(program, log))
            reason = " ".join(log.rstrip(b"\0").decode().split())
            raise BackendError(f"NVRTC cannot compile for {architecture}: {reason}. Update it, or use `device='cpu'`.")
        cubin = bytes(check_result(nvrtc.nvrtcGetCUBINSize(program)))
        check_result(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _load_kernels(device_index: int, word_bits: int) -> dict[str, Any]:
    cubin = compile_cubin(find_driver().gpus[device_index].architecture, word_bits)
    module = check_result(driver.cuModuleLoadData(cubin))
    return {name: check_result(driver.cuModuleGetFunction(module, name.encode())) for name in KERNEL_NAMES}
