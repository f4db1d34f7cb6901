"""An imported timm model against timm itself, on a directory of photos."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps

from benchmarks.common import print_table
from sista_edge import api
from sista_edge.kernels.hardware.gpus import find_driver
from sista_edge.runtime.data.directories import find_images

RUNS = [("torch", "fp32"), ("onnxruntime", "fp32"), ("onnxruntime", "fp16"), ("onnxruntime", "int8")]


@torch.no_grad()
def predict_with_timm(name: str, photos: list[Path]) -> Iterator[tuple[int, float]]:
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for photo in photos:
        image = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
        confidence, label = model(transform(image)[None])[0].softmax(0).max(0)
        yield int(label), float(confidence)


def measure_rows(name: str, directory: Path, stride: int, bundle: Path) -> Iterator[list[str]]:
    photos = list(find_images([directory]))[::stride]
    expected = list(predict_with_timm(name, photos))
    classes = api.import_(classifier=name, out=bundle).classifier.classes
    api.export(model=bundle, precision="fp16")
    api.export(model=bundle, precision="int8", calibration=directory)
    gpu_runs = [("tensorrt", "fp16")] if find_driver().gpus else []
    for backend, precision in RUNS + gpu_runs:
        predictions = api.predict(photos, model=bundle, backend=backend, precision=precision).predictions
        pairs = list(zip(predictions, expected, strict=True))
        match_count = sum(row.label == classes[label] for row, (label, _) in pairs)
        difference = max(abs(row.confidence - confidence) for row, (_, confidence) in pairs)
        yield [backend, precision, f"{match_count} of {len(photos)}", f"{difference:.2g}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--name", default="resnet50.a1_in1k")
    parser.add_argument("--stride", type=int, default=5, help="take every Nth photo")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        header = ["Backend", "Precision", "timm's top-1", "Largest difference in confidence"]
        print_table(header, measure_rows(options.name, options.photos, options.stride, Path(work_directory, "bundle")))
