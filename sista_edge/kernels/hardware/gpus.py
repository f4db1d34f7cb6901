"""GPU enumeration through libcuda. It imports neither torch nor cuda-bindings, which may be broken."""

import ctypes
from dataclasses import dataclass
from functools import cache

# Values of CUdevice_attribute in cuda.h.
COMPUTE_CAPABILITY_MAJOR = 75
COMPUTE_CAPABILITY_MINOR = 76


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    architecture: str  # such as sm_87
    memory_bytes: int


@dataclass(frozen=True)
class Driver:
    gpus: tuple[Gpu, ...] = ()
    cuda_version: tuple[int, int] | None = None  # (major, minor) of the newest supported CUDA release
    problem: str = ""  # the reason if `gpus` is empty


@cache
def find_driver() -> Driver:
    """Query the driver once. If it is absent or has no GPU, the result's `problem` says so."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Driver(problem="no NVIDIA driver is installed")
    version = ctypes.c_int()
    gpu_count = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(gpu_count))
    gpus = tuple(_query_gpu(cuda, index) for index in range(gpu_count.value))
    problem = "" if gpus else f"the NVIDIA driver finds no GPU (CUDA error {status})"
    return Driver(gpus, (version.value // 1000, version.value % 1000 // 10), problem)


def _query_gpu(cuda: ctypes.CDLL, index: int) -> Gpu:
    device = ctypes.c_int()
    major = ctypes.c_int()
    minor = ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    memory_bytes = ctypes.c_size_t()
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetAttribute(ctypes.byref(major), COMPUTE_CAPABILITY_MAJOR, device)
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), COMPUTE_CAPABILITY_MINOR, device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), device)
    return Gpu(index, name.value.decode(), f"sm_{major.value}{minor.value}", memory_bytes.value)
