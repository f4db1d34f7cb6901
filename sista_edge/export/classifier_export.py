"""A classifier's ONNX graph in any precision, returned only if it matches PyTorch."""

from torch import Tensor

from sista_edge.export.onnx_export import export_classifier_graph
from sista_edge.export.quantization.calibration import CalibrationRecord, CalibrationSource, add_calibration_record
from sista_edge.export.quantization.quantize import quantize_classifier
from sista_edge.export.verification.checks import require_passed
from sista_edge.export.verification.classifier import measure_baseline_errors, verify_classifier, verify_int8
from sista_edge.export.verification.images import VerificationImages
from sista_edge.options import Precision
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.bundle.manifest import CLASSIFIER_GRAPHS
from sista_edge.runtime.infer.onnx_runner import OnnxRunner
from sista_edge.runtime.infer.runner import Runner
from sista_edge.runtime.infer.torch_runner import TorchRunner
from sista_edge.runtime.models.classifier import Classifier


def export_verified_graph(
    classifier: Classifier, images: VerificationImages, progress: Progress, precision: Precision = Precision.FP32
) -> bytes:
    """`precision` is fp32 or fp16."""
    detail = "" if precision is Precision.FP32 else precision
    progress.report_units(Stage.EXPORT_CLASSIFIER, 0, 2, detail)
    graph = export_classifier_graph(classifier, precision)
    progress.report_units(Stage.EXPORT_CLASSIFIER, 1, 2, detail)
    runners: list[Runner] = [OnnxRunner(graph, CLASSIFIER_GRAPHS[precision])]
    if classifier.mean.is_cuda:
        runners.append(TorchRunner(classifier))
    require_passed(verify_classifier(classifier, runners, images))
    progress.report_units(Stage.EXPORT_CLASSIFIER, 2, 2, detail)
    return graph


def export_int8_graph(
    classifier: Classifier, images: VerificationImages, progress: Progress, pixels: Tensor, source: CalibrationSource
) -> bytes:
    """Calibrate on `pixels`, and verify on `images`. `source` is the origin of both."""
    progress.report_units(Stage.EXPORT_CLASSIFIER, 0, 2, Precision.INT8)
    graph = quantize_classifier(classifier, pixels)
    progress.report_units(Stage.EXPORT_CLASSIFIER, 1, 2, Precision.INT8)
    runner = OnnxRunner(graph, CLASSIFIER_GRAPHS[Precision.INT8])
    require_passed(verify_int8(classifier, runner, graph, images))
    errors = measure_baseline_errors(classifier, runner, graph) if source is CalibrationSource.DIRECTORY else {}
    progress.report_units(Stage.EXPORT_CLASSIFIER, 2, 2, Precision.INT8)
    return add_calibration_record(graph, CalibrationRecord(source, errors))
