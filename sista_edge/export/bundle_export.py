"""Export of a bundle's graphs and engines, and the selection of the existing graphs that an export keeps."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from sista_edge.errors import BundleError, SistaError, UsageError
from sista_edge.export.classifier_export import export_int8_graph, export_verified_graph
from sista_edge.export.onnx_export import export_generator_graph
from sista_edge.export.quantization import calibration
from sista_edge.export.quantization.calibration import CalibrationSource
from sista_edge.export.tensorrt import generator_engine
from sista_edge.export.tensorrt.classifier_engine import get_classifier_cache_entry, open_classifier_engine
from sista_edge.export.verification.checks import require_passed
from sista_edge.export.verification.classifier import verify_stored_int8
from sista_edge.export.verification.generator import verify_generator_graph
from sista_edge.export.verification.images import VerificationImages
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.options import Precision
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.bundle.manifest import CLASSIFIER_GRAPHS, GENERATOR_GRAPH, GRAPHS, MANIFEST, WEIGHTS
from sista_edge.runtime.bundle.storage import BUILT_IN, Bundle, BundleContents, check_destination, write_bundle
from sista_edge.runtime.bundle.weights import find_sampler, load_classifier
from sista_edge.runtime.infer.onnx_runner import OnnxRunner, require_onnxruntime
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.system.atomic_io import check_writable
from sista_edge.runtime.system.torch_config import is_cuda, use_seed

INT8_GRAPH = CLASSIFIER_GRAPHS[Precision.INT8]


@dataclass(frozen=True)
class BundleExporter:
    """One export in `precision`. Int8 is calibrated on `calibration_directory`, or else on the generator."""

    precision: Precision
    calibration_directory: Path | None
    device: torch.device
    progress: Progress

    def add_graphs(
        self, bundle: Bundle, output_directory: Path | None, *, for_engines: bool, force: bool
    ) -> tuple[Bundle, list[str]]:
        """Add verified graphs to `bundle`, or to a copy in `output_directory`. Return that and their file names.

        With `for_engines`, only missing classifier graphs are exported, because a new graph invalidates its engine.
        """
        graphs = _read_intact_graphs(bundle)
        precisions = list(dict.fromkeys([Precision.FP32, self.precision])) if bundle.manifest.classifier else []

        def list_missing_precisions() -> list[Precision]:
            reusable_names = graphs.keys() - ({INT8_GRAPH} if self.calibration_directory else set())
            return [precision for precision in precisions if CLASSIFIER_GRAPHS[precision] not in reusable_names]

        if for_engines and output_directory is None and not list_missing_precisions():
            return bundle, []
        require_onnxruntime()
        if output_directory is None and bundle.is_built_in:
            output_directory = Path(f"{BUILT_IN}-onnx")  # the installed package is never modified
        if output_directory is None:
            check_writable(bundle.directory / MANIFEST)
        else:
            check_destination(output_directory, force=force, source=bundle)
            graphs = merge_graphs_of_copy(graphs, bundle, output_directory)
        can_keep_int8 = self.precision is Precision.INT8 and self.calibration_directory is None
        int8_graph = _select_int8_graph(bundle, graphs) if can_keep_int8 else None
        if for_engines:
            precisions = list_missing_precisions()

        with use_seed(0, self.device):
            sampler = find_sampler(bundle, self.device)
            exported = self._export_classifier_graphs(bundle, precisions, int8_graph, sampler) if precisions else {}
            if sampler and not for_engines:
                with self.progress.report_stage(Stage.EXPORT_GENERATOR):
                    exported[GENERATOR_GRAPH] = export_generator_graph(sampler)
                    require_passed(verify_generator_graph(sampler, exported[GENERATOR_GRAPH]))

        if output_directory is None:
            bundle.add_files(exported)
        else:
            contents: BundleContents = {**bundle.get_stored_files(*WEIGHTS), **graphs, **exported}
            write_bundle(output_directory, bundle.manifest, contents, force=force)
        return Bundle.open(output_directory or bundle.directory), list(exported)

    def build_engines(self, bundle: Bundle, gpu: Gpu) -> tuple[tuple[Path, ...], dict[str, str]]:
        """Return the engine files, and the reason for each engine that was skipped."""
        open_classifier_engine(bundle, self.precision, gpu, self.progress)
        classifier_file = get_classifier_cache_entry(bundle, self.precision, gpu).file
        if bundle.manifest.gan is None:
            return (classifier_file,), {}
        if not is_cuda(self.device):
            return (classifier_file,), dict(generator_engine.NO_GENERATOR_ENGINE)
        sampler = generator_engine.load_engine_sampler(bundle, self.device)
        precision = generator_engine.get_generator_precision(self.precision)
        generator_engine.open_generator_engine(sampler, precision, gpu, self.progress)
        return (classifier_file, generator_engine.get_generator_cache_entry(sampler, precision, gpu).file), {}

    def _export_classifier_graphs(
        self, bundle: Bundle, precisions: list[Precision], int8_graph: bytes | None, sampler: Sampler | None
    ) -> dict[str, bytes]:
        """Return the graphs by file name. An existing `int8_graph` is verified and kept."""
        classifier = load_classifier(bundle, self.device)
        preprocessing = bundle.classifier.preprocessing
        if directory := self.calibration_directory:
            user_pixels, images = calibration.read_calibration_images(directory, preprocessing, self.device)
        else:
            images = VerificationImages.from_sampler(sampler, classifier)

        def export_graph(precision: Precision) -> bytes:
            if precision is not Precision.INT8:
                return export_verified_graph(classifier, images, self.progress, precision)
            if directory:
                return export_int8_graph(classifier, images, self.progress, user_pixels, CalibrationSource.DIRECTORY)
            if int8_graph:
                _require_valid_int8_graph(classifier, int8_graph, images)
                return int8_graph
            assert sampler is not None
            pixels = calibration.generate_calibration_images(sampler, bundle, self.progress)
            return export_int8_graph(classifier, images, self.progress, pixels, CalibrationSource.GENERATOR)

        return {CLASSIFIER_GRAPHS[precision]: export_graph(precision) for precision in precisions}


def merge_graphs_of_copy(graphs: dict[str, bytes], bundle: Bundle, directory: Path) -> dict[str, bytes]:
    """Return `graphs` with those that replacing an earlier copy of `bundle` in `directory` would lose."""
    try:
        copy = Bundle.open(directory)
    except BundleError:
        return graphs
    if copy.manifest.drop_graphs() != bundle.manifest.drop_graphs():
        return graphs
    copy_graphs = _read_intact_graphs(copy)
    merged_graphs = copy_graphs | graphs
    if INT8_GRAPH in copy_graphs and _is_generator_calibrated(merged_graphs[INT8_GRAPH]):
        merged_graphs[INT8_GRAPH] = copy_graphs[INT8_GRAPH]
    return merged_graphs


def _read_intact_graphs(bundle: Bundle) -> dict[str, bytes]:
    graphs = {}
    for name in GRAPHS:
        with suppress(BundleError):
            graphs[name] = bundle.read_file(name)
    return graphs


def _is_generator_calibrated(graph: bytes) -> bool:
    """Such a graph is reproducible from the bundle. Any other requires the user's images."""
    return calibration.read_calibration_record(graph).source == CalibrationSource.GENERATOR


def _select_int8_graph(bundle: Bundle, graphs: dict[str, bytes]) -> bytes | None:
    """Return the graph to keep without a calibration directory, or None to calibrate on the generator."""
    graph = graphs.get(INT8_GRAPH)
    if graph and not _is_generator_calibrated(graph):
        with suppress(BundleError):
            OnnxRunner(graph, INT8_GRAPH)  # a graph that does not load is replaced
            return graph
    if bundle.manifest.gan is None:
        raise UsageError("INT8 needs representative images to calibrate on. Give a directory with `calibration`.")
    return None


def _require_valid_int8_graph(classifier: Classifier, graph: bytes, images: VerificationImages) -> None:
    runner = OnnxRunner(graph, INT8_GRAPH)
    checks = verify_stored_int8(classifier, runner, graph, images)
    if runner.spec != classifier.spec or not all(check.passed for check in checks):
        raise SistaError(
            f"The existing {INT8_GRAPH} does not match the classifier. Give `calibration` to replace it, "
            "or delete the file to calibrate on the bundle's generator."
        )
