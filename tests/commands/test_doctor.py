import json

import pytest

from sista_edge import api
from sista_edge.commands import doctor
from sista_edge.commands.smoke_test_worker import run_smoke_test
from sista_edge.diagnostics.findings import DRIVER_HINT, SmokeTest, get_hint
from sista_edge.diagnostics.machine import MachineInfo
from sista_edge.kernels.hardware.gpus import Driver, Gpu
from sista_edge.runtime.system.subprocesses import run_module
from tests.helpers import start_python


@pytest.mark.slow
def test_broken_installation_reports_each_cause_and_fix(tmp_path, monkeypatch):
    site = tmp_path / "site"
    site.mkdir()
    (site / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    for name in ("onnxruntime", "onnxruntime_gpu", "opencv_python"):
        (site / f"{name}-1.0.dist-info").mkdir()
        (site / f"{name}-1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    process = start_python("-m", "sista_edge", "doctor", "--json", cwd=site)
    findings = {finding["subject"]: finding for finding in json.loads(process.communicate()[0])["findings"]}
    assert process.returncode == 1
    assert findings["onnxruntime (cpu)"]["status"] == "ok"
    assert findings["onnxruntime"]["fix"].startswith("pip uninstall -y onnxruntime onnxruntime-gpu && pip install")
    assert "libGL" in findings["opencv"]["detail"]
    assert findings["opencv"]["fix"].startswith("pip uninstall -y opencv-python ")

    process = start_python("-m", "sista_edge", "demo", cwd=site)
    (line,) = process.communicate()[1].splitlines()
    assert "libGL" in line and "doctor" in line


def test_cuda_smoke_test_reports_cpu_only_torch(monkeypatch):
    monkeypatch.setattr("torch.version.cuda", None)
    with pytest.raises(api.SistaError, match="CPU only"):
        run_smoke_test(SmokeTest.TORCH_CUDA)


@pytest.mark.parametrize(
    ("cuda_major", "is_jetson", "torch_fix", "tensorrt_fix"),
    [
        (13, False, "pip install torch torchvision", "tensorrt-cu13"),
        (12, False, "pip install 'torch<2.11'", "tensorrt-cu12"),
        (12, True, "py3-igpu", "py3-igpu"),
        (13, True, "pip install torch torchvision", "apt install"),
    ],
)
def test_hints_match_cuda_version_and_platform(monkeypatch, cuda_major, is_jetson, torch_fix, tensorrt_fix):
    driver = Driver((Gpu(0, "Mock GPU", "sm_87", 8 << 30),), (cuda_major, 6))
    monkeypatch.setattr(MachineInfo, "detect_machine", lambda: MachineInfo(driver, {"torch": "2.9.1+cpu"}, is_jetson))
    monkeypatch.setattr("sista_edge.diagnostics.findings.find_tensorrt_package", lambda: None)
    monkeypatch.setattr(doctor, "run_in_subprocess", {SmokeTest.TORCH_CUDA: "CPU only"}.get)
    result = api.doctor()
    findings = {finding.subject: finding for finding in result.findings}
    assert not result.healthy and findings["torch (cuda)"].status == "FAILED"
    assert torch_fix in findings["torch (cuda)"].fix and tensorrt_fix in findings["tensorrt"].fix
    assert findings["pruning kernel"].detail == "It needs torch (cuda)."


def test_machine_without_gpu_runs_only_cpu_tests(monkeypatch):
    machine = MachineInfo(Driver(problem="no driver"), {}, is_jetson=False)
    executed_tests = []
    monkeypatch.setattr(MachineInfo, "detect_machine", lambda: machine)
    monkeypatch.setattr(doctor, "run_in_subprocess", executed_tests.append)
    result = api.doctor()
    assert result.healthy
    assert executed_tests == [SmokeTest.OPENCV, SmokeTest.TORCH_CPU, SmokeTest.ONNXRUNTIME_CPU]
    assert [finding.fix for finding in result.findings if finding.fix] == [DRIVER_HINT]


@pytest.mark.parametrize(
    ("cuda_major", "smoke_test", "expected"),
    [
        (13, SmokeTest.ONNXRUNTIME_CUDA, "pip install onnxruntime-gpu"),
        (13, SmokeTest.ONNXRUNTIME_CPU, "pip install onnxruntime-gpu"),
        (12, SmokeTest.ONNXRUNTIME_CUDA, "`backend='tensorrt'`"),
        (12, SmokeTest.ONNXRUNTIME_CPU, "can abort on Orin"),
    ],
)
def test_onnxruntime_fix_matches_jetpack_version(cuda_major, smoke_test, expected):
    driver = Driver((Gpu(0, "Orin", "sm_87", 8 << 30),), (cuda_major, 2))
    assert expected in get_hint(smoke_test, MachineInfo(driver, {}, is_jetson=True))


@pytest.mark.parametrize(
    ("code", "reason"),
    [("print(1)", None), ("import os; os.kill(os.getpid(), 9)", "lack of memory"), ("1 / 0", "division by zero")],
)
def test_run_module_reports_exit_reason(tmp_path, monkeypatch, code, reason):
    (tmp_path / "child.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    failure = run_module("child", "", lambda line: None)
    assert failure is None if reason is None else reason in failure
