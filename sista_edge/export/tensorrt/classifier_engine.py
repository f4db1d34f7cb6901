"""A bundle's classifier on TensorRT. Only a cache miss imports torch."""

from sista_edge import __version__
from sista_edge.export.tensorrt.builder import build_engine
from sista_edge.export.tensorrt.engine_cache import EngineCacheEntry, EngineKind, load_engine
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.options import Precision
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.bundle.manifest import CLASSIFIER_GRAPHS
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.infer.runner import Runner, get_default_batch_size


def get_classifier_cache_entry(bundle: Bundle, precision: Precision, gpu: Gpu) -> EngineCacheEntry:
    """The key includes the spec, so that an edited manifest is verified again."""
    spec = bundle.classifier
    graph_hash = bundle.get_checksum(CLASSIFIER_GRAPHS[precision]).sha256
    version = __version__ if precision is Precision.INT8 else ""  # `read_tensorrt_graph` rewrites that graph
    max_batch_size = get_default_batch_size(spec.preprocessing.size)
    return EngineCacheEntry(EngineKind.CLASSIFIER, f"{graph_hash} {spec!r} {version}", precision, max_batch_size, gpu)


def open_classifier_engine(bundle: Bundle, precision: Precision, gpu: Gpu, progress: Progress) -> Runner:
    """Return a runner for the classifier of `bundle`. A cache miss builds and verifies its engine."""
    from sista_edge.runtime.infer.gpu_runner import GpuRunner  # NVIDIA's bindings are optional

    entry = get_classifier_cache_entry(bundle, precision, gpu)
    batch_size = entry.max_batch_size

    def verify_engine(runner: Runner) -> None:
        from sista_edge.export.verification.classifier import verify_classifier_engine

        with progress.report_stage(Stage.VERIFY_ENGINE, entry.kind):
            verify_classifier_engine(bundle, runner, gpu)

    return entry.load_or_build(
        load=lambda content: GpuRunner(load_engine(content, gpu), bundle.classifier, precision, gpu),
        build=lambda: build_engine(read_tensorrt_graph(bundle, precision), entry.kind, batch_size, gpu, progress),
        verify=verify_engine,
        classes=bundle.classifier.classes,
    )


def read_tensorrt_graph(bundle: Bundle, precision: Precision) -> bytes:
    """Return the classifier's graph in `precision`. TensorRT accepts only symmetric int8 quantization."""
    from sista_edge.export.quantization.quantize import convert_to_symmetric

    graph = bundle.read_file(CLASSIFIER_GRAPHS[precision])
    return convert_to_symmetric(graph) if precision == Precision.INT8 else graph
