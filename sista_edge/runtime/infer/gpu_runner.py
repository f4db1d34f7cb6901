"""The classifier on a GPU, through TensorRT or ONNX Runtime. Torch-free."""

import ctypes
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from sista_edge.kernels.hardware.driver import check_result, driver, use_primary_context
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.options import Precision
from sista_edge.runtime.bundle.specs import ClassifierSpec
from sista_edge.runtime.data.decoding import Pixels
from sista_edge.runtime.infer.runner import Binding, Logits, Program, get_default_batch_size


def _register_finalizer(owner: object, gpu_index: int, free: Callable[[Any], object], handle: Any) -> None:
    """Call `free(handle)` in the context of `gpu_index` when `owner` is garbage-collected."""

    def free_handle() -> None:
        with use_primary_context(gpu_index):
            free(handle)

    weakref.finalize(owner, free_handle).atexit = False  # the driver may be unloaded before exit handlers


class MirroredArray:
    """A float32 array in pinned host memory and on the GPU."""

    def __init__(self, shape: tuple[int, ...], gpu_index: int) -> None:
        array_type = ctypes.c_float * math.prod(shape)
        byte_count = ctypes.sizeof(array_type)
        with use_primary_context(gpu_index):
            self.host_pointer = check_result(driver.cuMemAllocHost(byte_count))
            _register_finalizer(self, gpu_index, driver.cuMemFreeHost, self.host_pointer)
            self.device_pointer = check_result(driver.cuMemAlloc(byte_count))
            _register_finalizer(self, gpu_index, driver.cuMemFree, self.device_pointer)
        self.host = np.ctypeslib.as_array(array_type.from_address(int(self.host_pointer))).reshape(shape)

    def get_binding(self, row_count: int) -> Binding:
        return Binding(int(self.device_pointer), self.host[:row_count].shape)


class GpuRunner:
    """Allocates buffers once, for an engine's maximum batch size, and splits larger batches."""

    def __init__(self, program: Program, spec: ClassifierSpec, precision: Precision, gpu: Gpu) -> None:
        self.program = program
        self.spec = spec
        self.precision = precision
        self.backend = program.backend
        self.device = program.device
        size = spec.preprocessing.size
        self.max_batch_size = get_default_batch_size(size)
        self.gpu_index = gpu.index
        with use_primary_context(gpu.index):
            self.stream = check_result(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        _register_finalizer(self, gpu.index, driver.cuStreamDestroy, self.stream)
        self.images = MirroredArray((self.max_batch_size, 3, size, size), gpu.index)
        self.logits = MirroredArray((self.max_batch_size, len(spec.classes)), gpu.index)

    def compute_logits(self, pixels: Pixels) -> Logits:
        batches = np.split(pixels, range(self.max_batch_size, len(pixels), self.max_batch_size))
        return np.concatenate([self._run_batch(batch) for batch in batches])

    def _run_batch(self, pixels: Pixels) -> Logits:
        images = self.images.host[: len(pixels)]
        logits = self.logits.host[: len(pixels)]
        images[:] = pixels.transpose(0, 3, 1, 2)
        with use_primary_context(self.gpu_index):
            pointers = (self.images.device_pointer, self.images.host_pointer)
            check_result(driver.cuMemcpyHtoDAsync(*pointers, images.nbytes, self.stream))
        bindings = {"images": self.images.get_binding(len(pixels)), "logits": self.logits.get_binding(len(pixels))}
        self.program.execute_graph(bindings, int(self.stream))
        with use_primary_context(self.gpu_index):
            pointers = (self.logits.host_pointer, self.logits.device_pointer)
            check_result(driver.cuMemcpyDtoHAsync(*pointers, logits.nbytes, self.stream))
            check_result(driver.cuStreamSynchronize(self.stream))
        return logits.copy()
