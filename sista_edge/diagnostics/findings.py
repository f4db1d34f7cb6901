"""The smoke tests that apply to a machine, their outcomes as findings, and the fix for each failure."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, unique

from sista_edge.diagnostics.machine import ONNXRUNTIME_PACKAGES, OPENCV_PACKAGES, TORCH_PACKAGES, MachineInfo
from sista_edge.kernels.hardware.tensorrt_library import find_tensorrt_package
from sista_edge.progress import Progress, Stage

DRIVER_HINT = "If there is a GPU, install NVIDIA's driver; in Docker, add --gpus all (--runtime nvidia on a Jetson)."
JETPACK_6_HINT = "On JetPack 6, build the Dockerfile with BASE=nvcr.io/nvidia/pytorch:26.02-py3-igpu."


@unique
class SmokeTest(Enum):
    """In execution order. The member identifies a test, and its value is only displayed."""

    OPENCV = "opencv"
    TORCH_CPU = "torch (cpu)"
    ONNXRUNTIME_CPU = "onnxruntime (cpu)"
    TORCH_CUDA = "torch (cuda)"
    PRUNING_KERNEL = "pruning kernel"
    ONNXRUNTIME_CUDA = "onnxruntime (cuda)"
    TENSORRT = "tensorrt"
    TENSORRT_PLUGIN = "tensorrt plugin"


CPU_TESTS = (SmokeTest.OPENCV, SmokeTest.TORCH_CPU, SmokeTest.ONNXRUNTIME_CPU)
GPU_TESTS = tuple(test for test in SmokeTest if test not in CPU_TESTS)
# A test runs only if these earlier tests have passed.
PREREQUISITES = {
    SmokeTest.TORCH_CUDA: (SmokeTest.TORCH_CPU,),
    SmokeTest.PRUNING_KERNEL: (SmokeTest.TORCH_CUDA,),
    SmokeTest.TENSORRT: (SmokeTest.TORCH_CPU,),
    SmokeTest.TENSORRT_PLUGIN: (SmokeTest.PRUNING_KERNEL, SmokeTest.TENSORRT),
}


class Status(StrEnum):
    OK = "ok"
    FAILED = "FAILED"
    UNAVAILABLE = "unavailable"  # not run: a GPU, an optional package or a prerequisite is missing


@dataclass(frozen=True)
class Finding:
    subject: str  # display text
    status: Status
    detail: str = ""
    fix: str = ""


def collect_findings(
    machine: MachineInfo, run_test: Callable[[SmokeTest], str | None], progress: Progress
) -> tuple[Finding, ...]:
    """Return a finding for any package conflict, then one per smoke test. `run_test` returns its error message."""
    tests = list(SmokeTest)
    findings: dict[SmokeTest, Finding] = {}
    for index in progress.track_range(Stage.TEST_BACKENDS, len(tests)):
        test = tests[index]
        findings[test] = _check_requirements(test, machine, findings) or _create_finding(test, machine, run_test(test))
    if len(machine.filter_installed(ONNXRUNTIME_PACKAGES)) > 1:
        detail = "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other."
        return (Finding("onnxruntime", Status.FAILED, detail, _get_onnxruntime_hint(machine)), *findings.values())
    return tuple(findings.values())


def _check_requirements(test: SmokeTest, machine: MachineInfo, findings: Mapping[SmokeTest, Finding]) -> Finding | None:
    """Return an UNAVAILABLE finding if `test` cannot run, given the `findings` of the earlier tests."""
    if test in GPU_TESTS and not machine.driver.gpus:
        problem = machine.driver.problem
        hint = DRIVER_HINT if test is GPU_TESTS[0] else ""
        return Finding(test.value, Status.UNAVAILABLE, f"{problem[:1].upper()}{problem[1:]}.", hint)
    unmet_names = [earlier.value for earlier in PREREQUISITES.get(test, ()) if findings[earlier].status != Status.OK]
    if unmet_names:
        return Finding(test.value, Status.UNAVAILABLE, f"It needs {' and '.join(unmet_names)}.")
    if test is SmokeTest.TENSORRT and not find_tensorrt_package():
        return Finding(test.value, Status.UNAVAILABLE, "TensorRT is not installed.", get_hint(test, machine))
    if test is SmokeTest.ONNXRUNTIME_CUDA and "onnxruntime-gpu" not in machine.versions:
        return Finding(test.value, Status.UNAVAILABLE, "onnxruntime-gpu is not installed.", get_hint(test, machine))
    return None


def _create_finding(test: SmokeTest, machine: MachineInfo, error_message: str | None) -> Finding:
    if not error_message:
        return Finding(test.value, Status.OK)
    if "libGL" in error_message:  # the PyTorch tests import OpenCV too
        detail = "This OpenCV is the desktop build, which needs libGL."
        return Finding(test.value, Status.FAILED, detail, get_hint(SmokeTest.OPENCV, machine))
    return Finding(test.value, Status.FAILED, f"{error_message}.", get_hint(test, machine, error_message))


def get_hint(test: SmokeTest, machine: MachineInfo, error_message: str = "") -> str:
    """Return the fix for `test` on `machine`. A dependency that `error_message` names takes precedence."""
    if test is SmokeTest.PRUNING_KERNEL or "NVRTC" in error_message or "cuda-bindings" in error_message:
        return f"pip install 'cuda-bindings[all]=={machine.cuda_major}.*'"
    match test:
        case SmokeTest.OPENCV:
            return _format_reinstall_command(machine, OPENCV_PACKAGES, "opencv-python-headless")
        case SmokeTest.TORCH_CPU | SmokeTest.TORCH_CUDA:
            return _get_torch_hint(machine)
        case SmokeTest.ONNXRUNTIME_CUDA if machine.is_jetpack_6:
            return "Use `backend='tensorrt'`. onnxruntime-gpu has no wheel for CUDA 12 on aarch64."
        case SmokeTest.ONNXRUNTIME_CPU | SmokeTest.ONNXRUNTIME_CUDA:
            return _get_onnxruntime_hint(machine)
        case SmokeTest.TENSORRT | SmokeTest.TENSORRT_PLUGIN:
            return _get_tensorrt_hint(machine)


def _get_onnxruntime_hint(machine: MachineInfo) -> str:
    if machine.is_jetpack_6:
        command = _format_reinstall_command(machine, ONNXRUNTIME_PACKAGES, "onnxruntime")
        workaround = "use adapt with `export=False` and predict with `backend='torch'`"
        return f"{command}. That wheel can abort on Orin: then {workaround}, or upgrade to JetPack 7."
    if not machine.driver.gpus:
        requirement = "onnxruntime"
    elif machine.is_jetson:  # JetPack provides CUDA and cuDNN
        requirement = "onnxruntime-gpu"
    elif machine.cuda_major < 13:  # the wheels on PyPI use CUDA 13 since 1.27
        requirement = "'onnxruntime-gpu[cuda,cudnn]<1.27'"
    else:
        requirement = "'onnxruntime-gpu[cuda,cudnn]'"
    return _format_reinstall_command(machine, ONNXRUNTIME_PACKAGES, requirement)


def _get_torch_hint(machine: MachineInfo) -> str:
    if machine.is_jetpack_6:
        return JETPACK_6_HINT
    needs_cuda_12 = machine.driver.gpus and machine.cuda_major < 13  # PyPI's wheels use CUDA 13 since 2.11
    requirement = "'torch<2.11'" if needs_cuda_12 else "torch"
    return _format_reinstall_command(machine, TORCH_PACKAGES, f"{requirement} torchvision")


def _get_tensorrt_hint(machine: MachineInfo) -> str:
    if machine.is_jetpack_6:  # its TensorRT bindings require Python 3.10
        return JETPACK_6_HINT
    if machine.is_jetson:  # TensorRT is part of JetPack, and has no wheel
        return "sudo apt install python3-libnvinfer, and create the venv with --system-site-packages"
    return f"pip install --upgrade tensorrt-cu{machine.cuda_major}"


def _format_reinstall_command(machine: MachineInfo, packages: tuple[str, ...], requirements: str) -> str:
    """Replace all installed `packages` with `requirements`. Their files overlap, so none can remain."""
    install_command = f"pip install {requirements}"
    if installed_packages := machine.filter_installed(packages):
        return f"pip uninstall -y {' '.join(installed_packages)} && {install_command}"
    return install_command
