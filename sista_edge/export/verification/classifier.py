"""Comparison of a classifier with PyTorch on the CPU: float from file to label, int8 by tensors, logits and labels."""

import copy
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from sista_edge.errors import BackendError, ImageError
from sista_edge.export.onnx_export import export_classifier_graph
from sista_edge.export.quantization.calibration import CalibrationSource, read_calibration_record
from sista_edge.export.quantization.quantize import RANGE_BATCH_SIZE, convert_to_symmetric
from sista_edge.export.verification.checks import Check, require_passed
from sista_edge.export.verification.images import (
    FULL_BATCH_SIZE,
    VerificationImages,
    add_gate_extremes,
    list_batch_sizes,
)
from sista_edge.export.verification.int8_simulation import simulate_int8
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.options import CPU_DEVICE, Backend, Device, DeviceType, Precision
from sista_edge.runtime.adapt.content.dead_leaves import generate_dead_leaves
from sista_edge.runtime.bundle.manifest import CLASSIFIER_GRAPHS
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import find_sampler, load_classifier
from sista_edge.runtime.data.decoding import Pixels
from sista_edge.runtime.data.tensors import to_array, to_pixels
from sista_edge.runtime.infer.predictor import compute_image_logits
from sista_edge.runtime.infer.runner import Logits, Runner, get_default_batch_size
from sista_edge.runtime.infer.torch_runner import TorchRunner
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.system.torch_config import CPU, to_torch_device, use_seed

NOISE_IMAGE_COUNT = 4
MAX_IMAGE_COUNT = 8  # for batch sizes other than FULL_BATCH_SIZE, which runs on all images
# Fractions of the largest logit. On a GPU, fp32 convolutions use TF32, which has the mantissa of fp16.
FP32_TOLERANCE = 1e-3
FP16_TOLERANCE = 2e-2

# For int8 only.
SYNTHETIC_IMAGE_COUNT = 16
MAX_LOGIT_IMAGE_COUNT = 32  # labels are checked on all the images
TENSOR_TOLERANCE = 0.1
# The logits may have CLIPPING_TOLERANCE more error than ERROR_MARGIN times what rounding explains.
CLIPPING_TOLERANCE = 0.05
ERROR_MARGIN = 1.25
LABEL_TOLERANCE = 0.01


def verify_classifier_engine(bundle: Bundle, runner: Runner, gpu: Gpu) -> None:
    """Raise `BackendError` if `runner`, a new engine on `gpu`, differs from the classifier of `bundle`."""
    classifier = load_classifier(bundle, CPU)

    def run_checks(sampling_device: Device) -> list[Check]:
        device = to_torch_device(sampling_device)
        with use_seed(0, device):
            images = VerificationImages.from_sampler(find_sampler(bundle, device), classifier)
            return verify_runners(bundle, classifier, [runner], images)

    try:
        checks = run_checks(Device(DeviceType.CUDA, gpu.index))
    except (BackendError, RuntimeError):  # TensorRT can work on a GPU that PyTorch cannot use
        checks = run_checks(CPU_DEVICE)
    require_passed(checks)


def verify_runners(
    bundle: Bundle, classifier: Classifier, runners: Sequence[Runner], images: VerificationImages
) -> list[Check]:
    float_runners = [runner for runner in runners if runner.precision != Precision.INT8]
    checks = verify_classifier(classifier, float_runners, images) if float_runners else []
    for runner in runners:
        if runner.precision == Precision.INT8:
            graph = bundle.read_file(CLASSIFIER_GRAPHS[Precision.INT8])
            checks += verify_stored_int8(classifier, runner, graph, images)
    return checks


def verify_classifier(classifier: Classifier, runners: Sequence[Runner], images: VerificationImages) -> list[Check]:
    reference = TorchRunner(copy.deepcopy(classifier).cpu())
    size = classifier.spec.preprocessing.size
    checks: list[Check] = []
    with tempfile.TemporaryDirectory() as directory:
        files = list(_write_image_files(add_gate_extremes(images.pixels, classifier), Path(directory)))
        expected = _compute_logits(reference, files, get_default_batch_size(2 * size))
        for runner in runners:
            for batch_size in list_batch_sizes(runner):
                count = len(files) if batch_size == FULL_BATCH_SIZE else min(len(files), MAX_IMAGE_COUNT)
                indices = (len(files) - 1 - np.arange(max(count, batch_size))) % len(files)
                actual = _compute_logits(runner, [files[index] for index in indices], batch_size)
                checks += _compare_logits(runner, actual, reference, expected[indices], batch_size)
    return checks


def _write_image_files(images: torch.Tensor, directory: Path) -> Iterator[Path]:
    """Write `images`, then uniform noise, as PNG and JPEG files of several sizes."""
    size = images.shape[-1]
    noise = torch.randint(256, (NOISE_IMAGE_COUNT, 3, size, size), dtype=torch.uint8)
    for index, pixels in enumerate(image for batch in (images, noise) for image in to_array(batch)):
        path = directory / f"{index}.{'jpg' if index % 2 else 'png'}"
        Image.fromarray(pixels).resize((size + 5 * (index % 3), size + 8 * (index % 4))).save(path)
        yield path


def _compute_logits(runner: Runner, files: list[Path], batch_size: int) -> Logits:
    rows = []
    for _, row in compute_image_logits(runner, files, runner.spec.preprocessing, batch_size):
        if isinstance(row, ImageError):
            raise row
        rows.append(row)
    return np.stack(rows)


def _compare_logits(
    runner: Runner, actual: Logits, reference: Runner, expected: Logits, batch_size: int
) -> Iterator[Check]:
    def create_check(subject: str, error: float, limit: float) -> Check:
        return Check.from_error(subject, runner, runner.precision, batch_size, error, limit)

    is_cpu_fp32 = runner.precision == Precision.FP32 and runner.device == DeviceType.CPU
    tolerance = FP32_TOLERANCE if is_cpu_fp32 else FP16_TOLERANCE
    if actual.shape != expected.shape:
        yield create_check("logits", np.inf, tolerance)
        return
    scale = max(1.0, float(np.abs(expected).max()))
    yield create_check("logits", float(np.abs(actual - expected).max()) / scale, tolerance)

    labels = np.take(runner.spec.classes, actual.argmax(1))
    is_predicted = labels[:, None] == np.array(reference.spec.classes)
    # Any class within the tolerance of the highest logit is accepted.
    is_accepted = expected >= expected.max(1, keepdims=True) - 2 * tolerance * scale
    yield create_check("labels", 1 - (is_accepted & is_predicted).any(1).mean(), 0)


def verify_stored_int8(classifier: Classifier, runner: Runner, graph: bytes, images: VerificationImages) -> list[Check]:
    """Check a bundle's `graph`, whose calibration images are no longer available.

    Synthetic images can exceed the ranges of a valid graph for a narrow domain, such as night images.
    A graph calibrated on a directory may therefore keep the errors that it had on them at export.
    """
    record = read_calibration_record(graph)
    image_sets = [images] if images.are_representative and record.source != CalibrationSource.DIRECTORY else []
    if record.source != CalibrationSource.GENERATOR or not image_sets:
        image_sets.append(_create_synthetic_images(classifier))
    checks = []
    for check in chain.from_iterable(verify_int8(classifier, runner, graph, image_set) for image_set in image_sets):
        tolerance = max(check.tolerance, ERROR_MARGIN * record.baseline_errors.get(check.subject, 0))
        checks.append(replace(check, tolerance=tolerance, passed=check.error <= tolerance))
    return checks


def measure_baseline_errors(classifier: Classifier, runner: Runner, graph: bytes) -> dict[str, float]:
    checks = verify_int8(classifier, runner, graph, _create_synthetic_images(classifier))
    return {check.subject: check.error for check in checks}


def verify_int8(classifier: Classifier, runner: Runner, graph: bytes, images: VerificationImages) -> list[Check]:
    """`runner` runs `graph` or, on TensorRT, an engine built from it."""

    def create_check(subject: str, batch_size: int, error: float, tolerance: float) -> Check:
        return Check.from_error(subject, runner, Precision.INT8, batch_size, error, tolerance)

    if runner.spec.classes != classifier.spec.classes:
        return [create_check("labels", 1, 1, LABEL_TOLERANCE)]
    all_pixels = to_array(images.pixels)
    reference = TorchRunner(copy.deepcopy(classifier).cpu())
    all_expected = _run_batches(reference, all_pixels, RANGE_BATCH_SIZE)
    pixels = all_pixels[:MAX_LOGIT_IMAGE_COUNT]
    expected = all_expected[:MAX_LOGIT_IMAGE_COUNT]

    executed_graph = convert_to_symmetric(graph) if runner.backend == Backend.TENSORRT else graph
    batches = _split_batches(pixels, RANGE_BATCH_SIZE)
    simulated, tensor_error = simulate_int8(export_classifier_graph(classifier), executed_graph, batches)
    checks = [create_check("tensors", RANGE_BATCH_SIZE, tensor_error, TENSOR_TOLERANCE)]

    rounding_error = np.nan_to_num(_compute_logit_error(simulated, expected), nan=0, posinf=0)
    tolerance = round(CLIPPING_TOLERANCE + ERROR_MARGIN * float(rounding_error), 3)
    for batch_size in list_batch_sizes(runner):
        indices = np.arange(max(len(pixels), batch_size)) % len(pixels)
        actual = _run_batches(runner, pixels[indices], batch_size)
        checks.append(create_check("logits", batch_size, _compute_logit_error(actual, expected[indices]), tolerance))

    if images.are_representative:
        loss = _compute_accuracy_loss(_run_batches(runner, all_pixels, FULL_BATCH_SIZE), all_expected)
        checks.append(create_check("labels", FULL_BATCH_SIZE, loss, LABEL_TOLERANCE))
    return checks


def _create_synthetic_images(classifier: Classifier) -> VerificationImages:
    """Return the same images on every call, so that errors can be compared with recorded ones."""
    with use_seed(0, CPU):
        images = generate_dead_leaves(SYNTHETIC_IMAGE_COUNT, classifier.spec.preprocessing.size, CPU)
    return VerificationImages(to_pixels(images), are_representative=False)


def _split_batches(pixels: Pixels, batch_size: int) -> list[Pixels]:
    return np.split(pixels, range(batch_size, len(pixels), batch_size))


def _run_batches(runner: Runner, pixels: Pixels, batch_size: int) -> Logits:
    return np.concatenate([runner.compute_logits(batch) for batch in _split_batches(pixels, batch_size)])


def _compute_logit_error(actual: Logits, expected: Logits) -> float:
    """Return the RMS error as a fraction of the logits' deviation. An offset to a whole row is no error."""
    if actual.shape != expected.shape:
        return np.inf
    variance = max(1.0, expected.var(axis=1).mean())
    return float(np.sqrt((actual - expected).var(axis=1).mean() / variance))


def _compute_accuracy_loss(actual: Logits, expected: Logits) -> float:
    """Return the accuracy that `actual` loses if the softmax of `expected` is the true distribution."""
    if actual.shape != expected.shape:
        return np.inf
    probabilities = torch.from_numpy(expected).softmax(1).numpy()
    predicted_probabilities = probabilities[np.arange(len(actual)), actual.argmax(1)]
    losses = np.sort(probabilities.max(1) - predicted_probabilities)
    if len(losses) < 1 / LABEL_TOLERANCE:  # with so few images, one changed label would fail a valid graph
        losses[-1] = 0
    return float(losses.mean())
