"""Writes an .npz of `images` and `labels` as one directory of PNG files per class."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sista_edge.runtime.data.decoding import Pixels, encode_png


def write_class_directories(images: Iterable[Pixels], labels: Iterable[int], output_directory: Path) -> Path:
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        class_directory = output_directory / str(label)
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / f"{index:05d}.png").write_bytes(encode_png(image))
    return output_directory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("npz", type=Path)
    parser.add_argument("output_directory", type=Path)
    options = parser.parse_args()
    arrays = np.load(options.npz)
    write_class_directories(arrays["images"], arrays["labels"], options.output_directory)
