"""Comparison of a generator on each backend with PyTorch: images by distance, and the pruning op exactly."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sista_edge.export.onnx_export import export_pruning_graph
from sista_edge.export.verification.checks import Check
from sista_edge.kernels.prune import prune
from sista_edge.kernels.pruning import reference
from sista_edge.options import Backend, Precision, PruneMode
from sista_edge.runtime.bundle.manifest import GENERATOR_GRAPH
from sista_edge.runtime.infer.compiled_sampler import CompiledSampler, execute_program
from sista_edge.runtime.infer.onnx_runner import OnnxSession
from sista_edge.runtime.infer.runner import Program
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.system.torch_config import DTYPES, is_cuda

BATCH_SIZES = (1, 2, 3)
TRIAL_COUNT = 3
PRUNING_BATCH_SIZE = 3

# Tolerances are fractions of the mean absolute pixel value.
EXACT_TOLERANCE = 5e-3  # fp32 on a CPU
HALF_TOLERANCE = 2e-2  # fp16, or TF32 on a GPU
# Pruning is discontinuous, so values at a threshold flip between backends. In fp16 or TF32, that changes an
# image by up to 5%. A graph that omits the pruning changes it by 14% or more.
PRUNED_HALF_TOLERANCE = 0.1

type GraphLoader = Callable[[bytes], Program]


@torch.no_grad()
def verify_generator_graph(sampler: Sampler, content: bytes) -> list[Check]:
    """Compare `content`, a bundle's generator.onnx, with `sampler` on the CPU."""
    baseline = copy.deepcopy(sampler).cpu()
    session = OnnxSession(content, GENERATOR_GRAPH)

    def measure_max_error(batch_size: int) -> float:
        latents = baseline.sample_latents(batch_size)
        gates = baseline.sample_gates(batch_size)
        gates[0] = True  # exercises every pruned layer
        actual = torch.from_numpy(session.run(latents=latents.numpy(), gates=gates.numpy()))
        return float(_compute_image_errors(actual, baseline(latents, gates)).max())

    image_checks = []
    for batch_size in BATCH_SIZES:
        error = _measure_median_error(measure_max_error, batch_size)
        image_checks.append(Check.from_error("generator", session, Precision.FP32, batch_size, error, EXACT_TOLERANCE))
    open_session = partial(OnnxSession, name="The pruning op")
    return [*verify_pruning(sampler, Precision.FP32, Backend.ONNXRUNTIME, open_session), *image_checks]


@torch.no_grad()
def verify_compiled_sampler(compiled: CompiledSampler) -> Iterator[Check]:
    """Compare `compiled` with PyTorch on the same device: both twins unpruned, then the pruned target."""
    baseline = Sampler(compiled.source, compiled.target, compiled.pruning)
    program = compiled.program
    precision = compiled.precision
    is_exact = precision is Precision.FP32 and not is_cuda(torch.device(program.device))
    unpruned_tolerance = EXACT_TOLERANCE if is_exact else HALF_TOLERANCE
    pruned_tolerance = EXACT_TOLERANCE if is_exact else PRUNED_HALF_TOLERANCE

    def measure_twin_errors(batch_size: int, *, is_pruned: bool) -> list[Tensor]:
        gates = baseline.sample_gates(batch_size).fill_(is_pruned)
        inputs = (baseline.sample_latents(batch_size), gates, baseline.target.sample_noise(batch_size))
        actual = compiled.generate_twins(*inputs)
        return list(map(_compute_image_errors, actual, baseline.generate_twins(*inputs)))

    def measure_pruned_error(batch_size: int) -> float:
        _, target_errors = measure_twin_errors(batch_size, is_pruned=True)
        return float(target_errors.mean())

    for batch_size in sorted({*BATCH_SIZES, baseline.target.spec.batch_size + 1}):
        error = float(torch.cat(measure_twin_errors(batch_size, is_pruned=False)).max())
        yield Check.from_error("twins", program, precision, batch_size, error, unpruned_tolerance)
        error = _measure_median_error(measure_pruned_error, batch_size)
        yield Check.from_error("generator", program, precision, batch_size, error, pruned_tolerance)


def verify_pruning(
    sampler: Sampler, precision: Precision, backend: Backend = Backend.TORCH, load: GraphLoader | None = None
) -> Iterator[Check]:
    """Compare the op with its reference: on the device of `sampler` and, given `load`, as a graph for `backend`."""
    if sampler.pruning.mode == PruneMode.NONE:
        return
    size = sampler.target.spec.size
    percentile = sampler.pruning.percentile
    values = torch.randn(2, PRUNING_BATCH_SIZE, 2, size, size).round(decimals=2)  # rounding creates ties
    x, fill = (tensor.clone() for tensor in values.to(DTYPES[precision]))
    inputs = {"x": x, "gate": torch.tensor([True, False, True])}
    if sampler.pruning.mode == PruneMode.REWIND:
        inputs["fill"] = fill
    expected = reference.prune(percentile=percentile, **inputs)

    def compare_output(executor: Program | Sampler, actual: Tensor) -> Check:
        mismatch_fraction = float((actual.cpu() != expected).float().mean())
        return Check.from_error("pruning", executor, precision, len(x), mismatch_fraction, 0)

    arguments = {name: tensor.to(sampler.device) for name, tensor in inputs.items()}
    yield compare_output(sampler, prune(arguments["x"], percentile, arguments.get("fill"), arguments["gate"]))
    if load:
        inputs["gate"] = inputs["gate"].int()
        program = load(export_pruning_graph(percentile, inputs, backend))
        host_tensors = inputs | {"pruned": torch.zeros_like(x)}
        tensors = {name: tensor.to(program.device) for name, tensor in host_tensors.items()}
        execute_program(program, tensors)
        yield compare_output(program, tensors["pruned"])


def _compute_image_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the mean absolute error of each image, relative to the mean absolute value of `expected`."""
    if actual.shape != expected.shape:
        return torch.tensor([torch.inf])
    return (actual - expected).abs().mean((1, 2, 3)) / expected.abs().mean()


def _measure_median_error(measure_error: Callable[[int], float], batch_size: int) -> float:
    """Return the median of `TRIAL_COUNT` trials. A wrong graph fails all, and a flip is rarely large."""
    return float(np.median([measure_error(batch_size) for _ in range(TRIAL_COUNT)]))
