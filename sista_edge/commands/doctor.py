"""The `doctor` command. It imports none of the libraries that it tests."""

import platform
from dataclasses import dataclass

from sista_edge.diagnostics.findings import Finding, SmokeTest, Status, collect_findings
from sista_edge.diagnostics.machine import MachineInfo
from sista_edge.progress import Progress, ProgressCallback
from sista_edge.runtime.system.subprocesses import run_module


@dataclass(frozen=True)
class DiagnosisResult:
    healthy: bool
    machine: str
    driver: str
    gpus: tuple[str, ...]
    versions: dict[str, str]
    findings: tuple[Finding, ...]


def doctor(*, progress: ProgressCallback | None = None) -> DiagnosisResult:
    """Run a smoke test on each backend. `healthy` is False if any finding has the status FAILED."""
    machine = MachineInfo.detect_machine()
    findings = collect_findings(machine, run_in_subprocess, Progress.from_callback(progress))
    system = f"{platform.platform()}, Python {platform.python_version()}"
    driver = machine.driver
    return DiagnosisResult(
        healthy=all(finding.status is not Status.FAILED for finding in findings),
        machine=f"Jetson, {system}" if machine.is_jetson else system,
        driver="for CUDA {}.{}".format(*driver.cuda_version) if driver.cuda_version else "none",
        gpus=tuple(f"{gpu.name}, {gpu.architecture}, {gpu.memory_bytes / 2**30:.0f} GiB" for gpu in driver.gpus),
        versions=machine.versions,
        findings=findings,
    )


def run_in_subprocess(test: SmokeTest) -> str | None:
    """Return None if `test` passes, else a one-line error message."""
    return run_module(f"{__package__}.smoke_test_worker", test.name, lambda line: None)
