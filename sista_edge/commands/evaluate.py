"""The `eval` command. On ONNX Runtime it never imports torch."""

from dataclasses import dataclass, replace
from pathlib import Path

from sista_edge.commands.predict import LabelingResult, open_labeler
from sista_edge.errors import translate_memory_errors
from sista_edge.options import ExecutionConfig, PathLike, get_model_name
from sista_edge.progress import SILENT, Progress, ProgressCallback
from sista_edge.runtime.infer.evaluation import Scores, evaluate_models
from sista_edge.runtime.infer.tables import check_table_path
from sista_edge.runtime.report.charts import check_plot, render_confusion_plot
from sista_edge.runtime.system.atomic_io import write_durably


@dataclass(frozen=True)
class EvaluationResult(Scores, LabelingResult):
    compared: "EvaluationResult | None" = None


@translate_memory_errors("a smaller model")
def eval(
    data: PathLike,
    *,
    model: PathLike | None = None,
    compare: PathLike | None = None,
    out: PathLike | None = None,
    plot: PathLike | None = None,
    camera_range: str | int | None = None,
    backend: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    batch_size: int | None = None,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> EvaluationResult:
    """Measure `model`, and `compare` if given, on the readable images of `data`. Classes match by name."""
    table_path = None if out is None else Path(out)
    if table_path:
        check_table_path(table_path, force=force)
    if plot is not None:
        check_plot(Path(plot), force=force)
    config = ExecutionConfig.parse(backend, device, precision)
    names = [str(get_model_name(model))]
    labelers = [open_labeler(model, config, batch_size, camera_range, Progress.from_callback(progress))]
    if compare is not None:
        names.append(str(compare))
        labelers.append(open_labeler(compare, config, batch_size, camera_range, SILENT))
    model_scores, skipped = evaluate_models(labelers, names, Path(data), table_path, force=force)
    results = [
        EvaluationResult.from_labeler(labeler, skipped, **vars(scores))
        for labeler, scores in zip(labelers, model_scores, strict=True)
    ]
    if plot is not None:
        matrices = [(f"{result.model}: {result.accuracy:.1%}", result.confusion) for result in results]
        Path(plot).parent.mkdir(parents=True, exist_ok=True)
        write_durably(Path(plot), render_confusion_plot(matrices, labelers[0].runner.spec.classes, Path(plot).suffix))
    return results[0] if compare is None else replace(results[0], compared=results[1])
