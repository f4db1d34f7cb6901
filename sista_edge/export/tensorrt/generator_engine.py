"""A sampler on TensorRT. The weights are inputs, so one engine serves all generators of an architecture."""

import copy
from collections.abc import Iterator

import torch

from sista_edge import __version__
from sista_edge.export.onnx_export import export_twins_graph
from sista_edge.export.tensorrt import engine_cache
from sista_edge.export.tensorrt.builder import build_engine
from sista_edge.export.tensorrt.engine_cache import EngineCacheEntry, EngineKind, load_engine
from sista_edge.export.verification.checks import Check, require_passed
from sista_edge.export.verification.generator import PRUNING_BATCH_SIZE, verify_compiled_sampler, verify_pruning
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.kernels.pruning.launch import SOURCE_PATH
from sista_edge.options import Backend, Precision
from sista_edge.progress import SILENT, Progress, Stage
from sista_edge.runtime.adapt.methods import get_default_pruning
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_sampler
from sista_edge.runtime.infer.compiled_sampler import CompiledSampler
from sista_edge.runtime.infer.runner import Program
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.system.hashing import compute_sha256
from sista_edge.runtime.system.torch_config import use_seed

ENGINE_PRECISIONS = (Precision.FP16, Precision.FP32)
NO_GENERATOR_ENGINE = {"tensorrt generator": "It needs a CUDA build of PyTorch."}
PERTURBATION_STD = 0.1  # of the noise on each parameter that simulates fine-tuning


def load_engine_sampler(bundle: Bundle, device: torch.device) -> Sampler:
    """A source bundle gets the default pruning of `adapt`, so that `adapt` reuses the cached engine."""
    return load_sampler(bundle, device, bundle.manifest.pruning or get_default_pruning(bundle.gan))


def get_generator_precision(classifier_precision: Precision) -> Precision:
    """Return the precision of the generator engine that accompanies a classifier engine."""
    return Precision.FP32 if classifier_precision is Precision.FP32 else Precision.FP16


def get_generator_cache_entry(sampler: Sampler, precision: Precision, gpu: Gpu) -> EngineCacheEntry:
    """The key has the package version and the plugin's kernel, which is verified too and is not in the graph."""
    graph_hash = compute_sha256(_export_graph(sampler, precision))
    graph_key = f"{graph_hash} {__version__} {compute_sha256(SOURCE_PATH)}"
    return EngineCacheEntry(EngineKind.GENERATOR, graph_key, precision, sampler.target.spec.batch_size, gpu)


def has_generator_engine(sampler: Sampler, precision: Precision, gpu: Gpu) -> bool:
    """Whether the engine of `sampler` is cached. If no generator's is, this exports no graph."""
    has_any_engine = engine_cache.has_cached_engine(EngineKind.GENERATOR, precision, gpu)
    return has_any_engine and get_generator_cache_entry(sampler, precision, gpu).was_built


def open_generator_engine(sampler: Sampler, precision: Precision, gpu: Gpu, progress: Progress) -> CompiledSampler:
    """Return `sampler` on TensorRT. A cache miss builds and verifies its engine."""
    entry = get_generator_cache_entry(sampler, precision, gpu)

    def verify_engine(compiled: CompiledSampler) -> None:
        with progress.report_stage(Stage.VERIFY_ENGINE, entry.kind), use_seed(0, sampler.device):
            require_passed(verify_generator_engine(compiled, gpu))

    return entry.load_or_build(
        load=lambda content: CompiledSampler(sampler, load_engine(content, gpu), precision),
        build=lambda: build_engine(_export_graph(sampler, precision), entry.kind, entry.max_batch_size, gpu, progress),
        verify=verify_engine,
    )


def verify_generator_engine(compiled: CompiledSampler, gpu: Gpu) -> Iterator[Check]:
    """Check the plugin, and then the images of `compiled`."""
    yield from verify_plugin(Sampler(compiled.source, None, compiled.pruning), compiled.precision, gpu)
    if compiled.target is compiled.source:  # equal weights would hide swapped inputs or outputs
        target = copy.deepcopy(compiled.source)
        for parameter in target.parameters():
            parameter.detach().add_(torch.randn_like(parameter), alpha=PERTURBATION_STD)
        compiled = compiled.with_target(target)
    yield from verify_compiled_sampler(compiled)


def verify_plugin(sampler: Sampler, precision: Precision, gpu: Gpu) -> Iterator[Check]:
    """Check the plugin in a separate engine, where its input is identical to that of the reference."""

    def compile_graph(graph: bytes) -> Program:
        return load_engine(build_engine(graph, "pruning op", PRUNING_BATCH_SIZE, gpu, SILENT), gpu)

    return verify_pruning(sampler, precision, Backend.TENSORRT, compile_graph)


def _export_graph(sampler: Sampler, precision: Precision) -> bytes:
    return export_twins_graph(sampler.target.spec, sampler.pruning, Backend.TENSORRT, precision)
