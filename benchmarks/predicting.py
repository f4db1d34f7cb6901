"""Whole `predict` commands with ResNet-50 on a CPU, against a timm script, on a directory of JPEG photos."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import print_table, time_command
from sista_edge.runtime.data.directories import find_images

MODEL_NAME = "resnet50.a1_in1k"
CLI = [sys.executable, "-m", "sista_edge"]
OFFLINE = {"HF_HUB_OFFLINE": "1"}  # so that no timed command asks the hub whether its model is current


def link_photos(photos: list[Path], directory: Path) -> Path:
    directory.mkdir()
    for index, photo in enumerate(photos):
        (directory / f"{index}{photo.suffix}").symlink_to(photo.resolve())
    return directory


def measure_rows(photo_directory: Path, max_count: int, round_count: int, work_directory: Path) -> Iterator[list[str]]:
    photos = list(find_images([photo_directory]))[:max_count]
    bundle = work_directory / "bundle"
    table = work_directory / "out.csv"
    time_command([*CLI, "import", "--classifier", MODEL_NAME, "--out", bundle])
    time_command(
        [*CLI, "export", "--model", bundle, "--precision=int8", "--calibration", photo_directory, "--device=cpu"]
    )
    predict = [*CLI, "predict", "--model", bundle, "--out", table, "--force", "--device=cpu"]
    commands = [
        [sys.executable, "-m", "benchmarks.timm_script", MODEL_NAME, table],
        *([*predict, "--precision", precision] for precision in ("fp32", "int8")),
    ]
    for count in (1, len(photos) // 10, len(photos)):
        source = photos[0] if count == 1 else link_photos(photos[:count], work_directory / str(count))
        rounds = [[time_command([*command, source], OFFLINE) for command in commands] for _ in range(round_count)]
        medians = [tuple(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
        timm_seconds, timm_bytes = medians[0]
        cells = (
            f"{seconds:.3g} s ({timm_seconds / seconds:.1f}x), {peak / 1e6:.0f} MB" for seconds, peak in medians[1:]
        )
        yield [str(count), f"{timm_seconds:.3g} s, {timm_bytes / 1e6:.0f} MB", *cells]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rows = measure_rows(options.photos, options.count, options.rounds, Path(directory))
        print_table(["Photos", "timm script", "Ours, fp32", "Ours, int8"], list(rows))
