"""The accuracy and speed of each precision on real target images, on ONNX Runtime on the CPU."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import measure_median_seconds, print_table
from benchmarks.folders import write_class_directories
from benchmarks.tasks import Directories, Task
from sista_edge import api
from sista_edge.commands.backend_selection import open_runner
from sista_edge.options import CPU_DEVICE, GRAPH_PRECISIONS, Backend, ExecutionConfig

BATCH_SIZE = 128
CASES = (("false-colour", "twins"), ("MNIST-M", "twins"), ("MNIST-M", "noshot"), ("C", "nrc"))


def measure_rows(directories: Directories) -> Iterator[list[str]]:
    model = directories.work / "adapted"
    pixels = np.zeros((BATCH_SIZE, 32, 32, 3), np.uint8)
    for domain, method in CASES:
        task = Task("digits", domain)
        data = task.load_test_set(directories)
        target = write_class_directories(data.images, data.labels, directories.work / domain)
        inputs = {"target": target} if method == "nrc" else {"shot": task.load_shots(directories)[0]}
        api.adapt(**inputs, model="digits", method=method, out=model, force=True)
        row = [f"{domain}, `{method}`"]
        for precision in GRAPH_PRECISIONS:
            api.export(model=model, precision=precision)
            accuracy = api.eval(target, model=model, precision=precision, device="cpu").accuracy
            runner = open_runner(model, ExecutionConfig(Backend.ONNXRUNTIME, CPU_DEVICE, precision))
            batch_seconds = measure_median_seconds(partial(runner.compute_logits, pixels), 21)
            row.append(f"{100 * accuracy:.2f} ({BATCH_SIZE / batch_seconds:.0f})")
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path, help="as for benchmarks.accuracy")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        print_table(["Target", *GRAPH_PRECISIONS], measure_rows(Directories(options.digits, Path(), Path(directory))))
