"""Runs every GPU test and timing, and writes gpu-report.md. Installs nothing."""

import platform
import subprocess
import sys
import time
from pathlib import Path

from sista_edge.diagnostics.machine import MachineInfo
from sista_edge.kernels.hardware.tensorrt_library import find_tensorrt_package

ROOT = Path(__file__).parents[1]
REPORT_PATH = ROOT / "gpu-report.md"
DESCRIBE_GPU = "import torch; print(torch.cuda.get_device_properties(0), 'CUDA', torch.version.cuda)"

GPU_TESTS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/**/test_gpu*.py"))
PYTEST = ["-m", "pytest", "-v", "--tb=short", "--no-header", *GPU_TESTS]
TOTAL_TIMEOUT = 540  # seconds for finding the GPU and for all of `CHECKS`
# A title, the timeout in seconds, and Python's arguments.
CHECKS = (
    ("Tests", 330, [*PYTEST, "-m", "not tensorrt"]),
    ("Pruning kernel", 80, ["-m", "benchmarks.pruning", "--device=cuda"]),
    ("The built-in bundle", 60, ["-m", "sista_edge", "bench", "--model=digits", "--device=cuda"]),
    ("A default adapt at 1024×1024", 180, ["-m", "benchmarks.paper_scale", "--device=cuda"]),
)
# Last, because nothing bounds how long TensorRT takes to build on a small box.
ENGINE_CHECK = ("TensorRT engines", 3600, [*PYTEST, "-m", "tensorrt"])


def run_check(arguments: list[str], timeout: float) -> tuple[str, str]:
    """Return the status and output of Python with `arguments`. A crash loses only this check."""
    command = [sys.executable, "-u", *arguments]
    try:
        process = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=timeout)
    except subprocess.TimeoutExpired as expired:
        return "FAILED (timeout)", (expired.stdout or b"").decode(errors="replace")
    return "FAILED" if process.returncode else "passed", process.stdout.decode(errors="replace")


def main() -> int:
    deadline = time.monotonic() + TOTAL_TIMEOUT
    REPORT_PATH.write_text("", "utf-8")

    def write_report(text: str) -> None:
        print(text, end="\n\n", flush=True)
        with REPORT_PATH.open("a", encoding="utf-8") as file:
            file.write(text + "\n\n")

    write_report(f"# GPU check\n\n{platform.platform()}, Python {platform.python_version()}")
    write_report(", ".join(f"{name} {version}" for name, version in MachineInfo.detect_machine().versions.items()))
    status, gpu = run_check(["-c", DESCRIBE_GPU], 30)
    if status != "passed":
        write_report(f"FAILED: PyTorch finds no GPU, so nothing was checked. {gpu.strip().rpartition(chr(10))[2]}")
        return 1
    write_report(gpu.strip())

    statuses = []
    if not find_tensorrt_package():
        write_report("TensorRT engines: skipped, because TensorRT is not installed.")
    for title, timeout, arguments in (*CHECKS, ENGINE_CHECK) if find_tensorrt_package() else CHECKS:
        start_time = time.monotonic()
        remaining_time = timeout if title == ENGINE_CHECK[0] else max(deadline - start_time, 0)
        status, output = run_check(arguments, min(timeout, remaining_time))
        statuses.append(status)
        write_report(f"## {title}: {status} in {time.monotonic() - start_time:.0f} s\n\n```\n{output.strip()}\n```")
    return int(set(statuses) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
