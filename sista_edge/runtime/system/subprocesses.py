"""Running a module of this package in a subprocess, to isolate crashes and memory leaks."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path


def run_module(
    module: str, argument: str, on_line: Callable[[str], None], environment: Mapping[str, str] | None = None
) -> str | None:
    """Call `on_line` for each line of stdout. Return None on success, else the cause in one line."""
    # The child imports what this process would, and nothing from the user's working directory.
    python_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    with (
        tempfile.TemporaryDirectory() as working_directory,
        tempfile.TemporaryFile("w+", errors="replace") as stderr,
        subprocess.Popen(
            [sys.executable, "-m", module, argument],
            cwd=working_directory,
            env={**os.environ, "PYTHONPATH": python_path, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            errors="replace",
        ) as process,
    ):
        try:
            for line in process.stdout or ():
                on_line(line.strip())
            exit_status = process.wait()
        finally:
            process.kill()
            process.wait()  # after KeyboardInterrupt, `Popen.__exit__` waits only 0.25 s
        if exit_status == -signal.SIGKILL:
            return "it was killed, probably for lack of memory"
        stderr.seek(0)
        last_stderr_line = stderr.read().strip().rpartition("\n")[2].rstrip(".")
        return (last_stderr_line or f"it ended with status {exit_status}") if exit_status else None
