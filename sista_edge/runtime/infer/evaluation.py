"""Confusion matrices of one or two models on a labeled dataset. Torch-free."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path

from sista_edge.errors import SistaError
from sista_edge.runtime.data.datasets import check_classes, read_examples
from sista_edge.runtime.data.directories import SkipCounts
from sista_edge.runtime.data.names import NameMatcher
from sista_edge.runtime.infer.predictor import Labeler, Prediction
from sista_edge.runtime.infer.tables import get_columns, to_row, write_table

type LabelCounts = Counter[tuple[str, tuple[str | None, ...]]]
"""Image counts by true class and by each model's label, which is None for an unreadable image."""


@dataclass(frozen=True)
class Scores:
    model: str
    accuracy: float
    class_accuracy: dict[str, float]
    confusion: dict[str, dict[str, int]]  # image counts by true class, then by label
    only_right: int | None = None  # images that only this model labels correctly. None with one model


def evaluate_models(
    labelers: Sequence[Labeler], model_names: Sequence[str], data: Path, out: Path | None, *, force: bool
) -> tuple[list[Scores], SkipCounts]:
    """Return the scores of each of `labelers` on `data`, and the skipped files. Write the rows to `out`."""
    # The models read the same images, and often only the adapted one records their camera range.
    camera_range = next(filter(None, (labeler.preprocessing.camera_range for labeler in labelers)), None)
    for labeler in labelers:
        if not labeler.preprocessing.camera_range:
            labeler.preprocessing = replace(labeler.preprocessing, camera_range=camera_range)
    classes = labelers[0].runner.spec.classes
    skipped: SkipCounts = Counter()
    class_counts = Counter(example.label for example in read_examples(data, classes, skipped))
    for labeler in labelers:
        check_classes(data, class_counts, labeler.runner.spec.classes)
    columns = get_columns(1) + (("truth", "compared_label") if len(labelers) > 1 else ("truth",))
    label_counts: LabelCounts = Counter()
    with write_table(out, columns, force=force) if out else nullcontext() as writer:
        for truth, predictions in _predict_examples(labelers, data, class_counts.total()):
            labels = tuple(prediction.label for prediction in predictions)
            label_counts[truth, labels] += 1
            if writer:
                writer.write_row(to_row(predictions[0]) | {"truth": truth, "compared_label": labels[-1]})
    for labeler in labelers:
        if labeler.error_count == labeler.row_count:
            raise SistaError(f"No image in {data} could be read. The first: {labeler.first_error}")
    return [_compute_scores(label_counts, classes, model_names, index) for index in range(len(labelers))], skipped


def _predict_examples(labelers: Sequence[Labeler], data: Path, total: int) -> Iterator[tuple[str, list[Prediction]]]:
    """Yield each true class and each model's prediction, with classes in the first model's spelling."""
    classes = labelers[0].runner.spec.classes
    match_name = NameMatcher(classes).match_name
    examples, *copies = tee(read_examples(data, classes), 1 + len(labelers))
    path_streams = [(example.path for example in copy) for copy in copies]
    runs = [labeler.label_images(paths, total) for labeler, paths in zip(labelers, path_streams, strict=True)]
    for example, *results in zip(examples, *runs, strict=True):
        yield example.label, [replace(row, label=row.label and match_name(row.label)) for _, row in results]


def _compute_scores(counts: LabelCounts, classes: Sequence[str], model_names: Sequence[str], index: int) -> Scores:
    matrix: dict[str, Counter[str]] = {name: Counter() for name in classes}
    exclusive_count = 0
    for (truth, labels), count in counts.items():
        if (label := labels[index]) is not None:
            matrix[truth][label] += count
        if label == truth and labels.count(truth) == 1:
            exclusive_count += count
    rows = {name: row for name, row in matrix.items() if row}
    return Scores(
        model=model_names[index],
        accuracy=sum(row[name] for name, row in rows.items()) / sum(row.total() for row in rows.values()),
        class_accuracy={name: row[name] / row.total() for name, row in rows.items()},
        confusion={name: dict(row.most_common()) for name, row in rows.items()},
        only_right=exclusive_count if len(model_names) > 1 else None,
    )
