"""A sampler on ONNX Runtime."""

from sista_edge.export.onnx_export import export_twins_graph
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.options import Backend, Precision
from sista_edge.runtime.infer.compiled_sampler import CompiledSampler
from sista_edge.runtime.infer.onnx_runner import OnnxSession
from sista_edge.runtime.models.sampler import Sampler


def open_onnx_sampler(sampler: Sampler, precision: Precision, gpu: Gpu | None) -> CompiledSampler:
    """Export `sampler` and load its graph on `gpu`, which must hold its weights. None is the CPU."""
    graph = export_twins_graph(sampler.target.spec, sampler.pruning, Backend.ONNXRUNTIME, precision)
    return CompiledSampler(sampler, OnnxSession(graph, "The generator", gpu), precision)
