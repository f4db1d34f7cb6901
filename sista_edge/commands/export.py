"""The `export` command."""

from dataclasses import dataclass
from pathlib import Path

import torch

from sista_edge import options
from sista_edge.errors import UsageError
from sista_edge.export.bundle_export import BundleExporter
from sista_edge.kernels.hardware.tensorrt_library import load_tensorrt
from sista_edge.options import Backend, ExecutionConfig, ExportFormat, PathLike, Precision, get_model_name
from sista_edge.progress import Progress, ProgressCallback
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.system.devices import require_gpu
from sista_edge.runtime.system.torch_config import to_torch_device


@dataclass(frozen=True)
class ExportResult:
    out: Path
    files: tuple[Path, ...]
    device: str
    format: str
    precision: Precision
    skipped: dict[str, str]  # the reason for each engine that this machine cannot build


def export(
    *,
    model: PathLike | None = None,
    out: PathLike | None = None,
    format: str = "onnx",
    precision: str = "fp32",
    calibration: PathLike | None = None,
    device: str = "auto",
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> ExportResult:
    """Add verified graphs to a bundle, or to a copy at `out`. `format="tensorrt"` also builds its engines."""
    export_format = ExportFormat.parse("format", format)
    config = ExecutionConfig.parse(Backend.AUTO, device, precision, options.GRAPH_PRECISIONS)
    bundle = Bundle.open(get_model_name(model))
    if calibration is not None and config.precision is not Precision.INT8:
        raise UsageError("`calibration` has no effect without `precision='int8'`.")
    if export_format is not ExportFormat.ONNX or config.precision is not Precision.FP32 or bundle.manifest.gan is None:
        bundle.require_classifier()
    gpu = require_gpu(config.device, "TensorRT") if export_format is ExportFormat.TENSORRT else None
    if gpu:
        load_tensorrt()
    torch_device = to_torch_device(options.CPU_DEVICE if gpu and not torch.cuda.is_available() else config.device)

    output_directory = None if out is None else Path(out)
    calibration_directory = None if calibration is None else Path(calibration)
    exporter = BundleExporter(config.precision, calibration_directory, torch_device, Progress.from_callback(progress))
    bundle, graph_names = exporter.add_graphs(bundle, output_directory, for_engines=gpu is not None, force=force)
    if gpu is None:
        files = tuple(bundle.directory / name for name in graph_names)
        return ExportResult(bundle.directory, files, str(torch_device), export_format, config.precision, {})
    files, skipped = exporter.build_engines(bundle, gpu)
    return ExportResult(bundle.directory, files, f"cuda:{gpu.index}", export_format, config.precision, skipped)
