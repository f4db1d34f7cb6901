"""ONNX graphs with a dynamic batch. A graph carries its own precision, so no builder needs a flag for it.

Each export embeds its weights in a copy of a cached trace.
"""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from sista_edge.export.graph_passes import embed_weights, serialize_model
from sista_edge.export.trace_cache import load_trace
from sista_edge.export.tracing import get_weights, trace_module
from sista_edge.kernels.pruning import reference
from sista_edge.kernels.pruning.launch import PLUGIN_NAME, PLUGIN_NAMESPACE, PLUGIN_VERSION
from sista_edge.options import Backend, Precision
from sista_edge.runtime.bundle.specs import GanSpec, Pruning
from sista_edge.runtime.infer.compiled_sampler import OUTPUT_NAMES, create_batch_inputs
from sista_edge.runtime.infer.onnx_runner import METADATA_KEY, PRECISION_KEY
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.sampler import PruneOp, Sampler
from sista_edge.runtime.system.torch_config import DTYPES

EXAMPLE_BATCH_SIZE = 2
PRUNING_KEY = "sista_edge.pruning"


def _prune_with_plugin(x: Tensor, percentile: float, fill: Tensor | None, gate: Tensor | None) -> Tensor:
    """Emit the node that TensorRT's parser maps to `kernels.pruning.plugin`. Valid only during export."""
    rank = reference.compute_threshold_rank(percentile, x.shape[2] * x.shape[3])
    inputs = [x, gate] if fill is None else [x, gate, fill]
    attributes: dict[str, Any] = {"plugin_namespace": PLUGIN_NAMESPACE, "plugin_version": PLUGIN_VERSION, "rank": rank}
    operator = f"{PLUGIN_NAMESPACE}::{PLUGIN_NAME}"
    return torch.onnx.ops.symbolic(operator, inputs, attributes, dtype=x.dtype, shape=x.shape, version=1)


def _prune_with_top_k(x: Tensor, percentile: float, fill: Tensor | None, gate: Tensor | None) -> Tensor:
    return reference.prune(x, percentile, fill, None if gate is None else gate.bool())


# TensorRT limits TopK to 3840 values, which a median exceeds from 128×128.
PRUNE_OPS: dict[Backend, PruneOp] = {Backend.ONNXRUNTIME: _prune_with_top_k, Backend.TENSORRT: _prune_with_plugin}


def export_classifier_graph(classifier: Classifier, precision: Precision = Precision.FP32) -> bytes:
    """Return a graph from `images` (N×3×size×size, RGB floats from 0 to 255) to `logits`."""
    spec = classifier.spec
    weights = get_weights(classifier)

    def trace_graph() -> ir.Model:
        cpu_classifier = copy.deepcopy(classifier).cpu()
        for module in filter(None, (cpu_classifier, cpu_classifier.source)):
            module.network.to(DTYPES[precision])
        images = torch.empty(EXAMPLE_BATCH_SIZE, 3, spec.preprocessing.size, spec.preprocessing.size)
        return trace_module(cpu_classifier, {"images": images}, ["logits"])

    sizes = (spec.preprocessing.size, spec.network_size)
    key = (spec.library, spec.architecture, sizes, precision, _describe_tensors(weights))
    model = load_trace(key, trace_graph)
    embed_weights(model, weights)
    return serialize_model(model, {METADATA_KEY: json.dumps(asdict(spec)), PRECISION_KEY: precision})


def export_generator_graph(sampler: Sampler) -> bytes:
    """Return a graph from `latents` and, if `sampler` prunes, `gates` to `images`, with the stored noise."""
    module = Sampler(sampler.source, sampler.target, sampler.pruning, reference.prune)
    latents = module.sample_latents(EXAMPLE_BATCH_SIZE).cpu()
    inputs = {"latents": latents, "gates": module.sample_gates(EXAMPLE_BATCH_SIZE).cpu()}
    precisions = (module.source.precision, module.target.precision)
    key = ("generator", json.dumps(asdict(module.target.spec)), module.pruning, module.is_finetuned, precisions)
    model = load_trace(key, lambda: trace_module(copy.deepcopy(module).cpu(), inputs, ["images"]))
    embed_weights(model, get_weights(module))
    return serialize_model(model, {PRUNING_KEY: json.dumps(asdict(sampler.pruning))})


class _TwinsModule(Sampler):
    def forward(self, latents: Tensor, gates: Tensor, *noise: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return self.generate_twins(latents, gates, noise)


def export_twins_graph(spec: GanSpec, pruning: Pruning, backend: Backend, precision: Precision) -> bytes:
    """Return the graph of `CompiledSampler`. Its weights are inputs, so it is valid for any adaptation."""
    prune_op = PRUNE_OPS[backend]

    def trace_graph() -> ir.Model:
        with torch.random.fork_rng([]):
            twins = _TwinsModule(Generator(spec), Generator(spec), pruning, prune_op, DTYPES[precision])
            latents = twins.sample_latents(EXAMPLE_BATCH_SIZE)
            gates = twins.sample_gates(EXAMPLE_BATCH_SIZE)
            inputs = create_batch_inputs(latents, gates, twins.target.sample_noise(EXAMPLE_BATCH_SIZE))
        return trace_module(twins.requires_grad_(False), inputs, OUTPUT_NAMES)

    key = ("twins", json.dumps(asdict(spec)), pruning, backend, precision)
    return serialize_model(load_trace(key, trace_graph), {})


def export_pruning_graph(percentile: float, inputs: Mapping[str, Tensor], backend: Backend) -> bytes:
    """Return a graph of the pruning operator, from `x`, `gate` and optionally `fill` to `pruned`."""
    prune_op = PRUNE_OPS[backend]

    class PruningModule(nn.Module):
        def forward(self, x: Tensor, gate: Tensor, fill: Tensor | None = None) -> Tensor:
            return prune_op(x, percentile, fill, gate)

    key = ("pruning", percentile, backend, _describe_tensors(inputs))
    return serialize_model(load_trace(key, lambda: trace_module(PruningModule(), inputs, ["pruned"])), {})


def _describe_tensors(tensors: Mapping[str, Tensor]) -> Sequence[object]:
    return tuple((name, tensor.shape, tensor.dtype) for name, tensor in tensors.items())
