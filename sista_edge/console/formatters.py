"""Each command's result as lines of text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sista_edge import api
from sista_edge.options import PruneMode
from sista_edge.runtime.bundle.specs import format_names
from sista_edge.runtime.data.directories import describe_skipped_files

VERIFIED_SUFFIX = ", with a verified classifier.onnx"


def format_adaptation_result(result: api.AdaptationResult) -> Iterator[str]:
    guard = result.guard
    yield result.outcome
    yield f"Model:   {result.model}, on {result.device} in {result.seconds} s"
    yield f"Method:  {result.method}, prune {result.prune}, from {_format_image_count(result.images)}"
    yield f"Content: {result.content.description}, with {result.backend} in {result.precision}"
    if result.style:
        yield f"Style:   {', '.join(result.style)}"
    yield f"Guard:   {guard.describe_estimates()}. On source samples: {guard.source_agreement:.0%}"
    yield f"Bundle:  {result.out}{VERIFIED_SUFFIX if result.verified else ''}"
    yield f"Report:  {result.report}"
    yield from (f"Note:    {note}" for note in result.notes)


def format_prediction_result(result: api.PredictionResult) -> str:
    resumed = f" An earlier run wrote {result.resumed} of the rows." if result.resumed else ""
    return " ".join([f"Labeled {_describe_run(result)}.{resumed}", *describe_skipped_files(result.skipped)])


def format_evaluation_result(result: api.EvaluationResult) -> Iterator[str]:
    models = [result, result.compared] if result.compared else [result]
    for model in models:
        suffix = f": {model.model}" if result.compared else "."
        yield f"Accuracy {model.accuracy:.2%} on {_describe_run(model)}{suffix}"
    yield from describe_skipped_files(result.skipped)
    yield ""
    rows = [["Class", "Images", "Accuracy", "Most often taken for"]]
    if result.compared:
        rows = [["Class", "Images", result.model, result.compared.model, "Difference"]]
    for name, counts in result.confusion.items():
        accuracies = [model.class_accuracy.get(name, 0) for model in models]
        top_error = next((f"{label} ({count})" for label, count in counts.items() if label != name), "")
        last_cell = f"{100 * (accuracies[0] - accuracies[1]):+.1f}" if result.compared else top_error
        rows.append([name, str(sum(counts.values())), *(f"{value:.2%}" for value in accuracies), last_cell])
    yield from format_table(rows)
    if result.compared:
        yield ""
        yield from (f"Only {model.model} is right on {_format_image_count(model.only_right or 0)}." for model in models)


def format_sampling_result(result: api.SamplingResult) -> Iterator[str]:
    samples = f"{result.images} from the {result.generator} generator (prune {result.prune})"
    yield f"Drew {samples} with {result.backend} ({result.device}) in {result.precision} into {result.out}."


def format_export_result(result: api.ExportResult) -> Iterator[str]:
    yield from (f"Exported on {result.device} and verified: {path}" for path in result.files)
    yield from _format_skip_reasons(result.skipped)


def format_verification_result(result: api.VerificationResult) -> Iterator[str]:
    rows = []
    for check in result.checks:
        cells = [check.subject, check.backend, check.precision, f"batch {check.batch_size}"]
        rows.append(["ok" if check.passed else "FAILED", *cells, f"error {check.error:.1e}, limit {check.tolerance:g}"])
    yield from format_table(rows, aligns_right=False)
    yield from _format_skip_reasons(result.skipped)


def format_training_result(result: api.TrainingResult, *, trains_generator: bool) -> Iterator[str]:
    dataset = f"{result.images} images of {len(result.classes)} classes"
    yield f"Trained on {dataset} on {result.device} in {result.precision}, in {result.seconds:.0f} s."
    if (accuracy := result.held_out_accuracy) is None:
        yield "Held-out accuracy: not measured. It needs labels, and ten images or more."
    else:
        yield f"Held-out accuracy: {accuracy:.1%} on {_format_image_count(result.held_out_images)}."
    if result.covers_every_class:
        rarest = min(result.classes, key=result.sample_shares.__getitem__)
        fraction = result.sample_shares[rarest]
        yield f"The generator covers every class. The rarest, '{rarest}', is {fraction:.1%} of its samples."
    elif result.missing_classes:
        hint = " More images or --effort may help." if trains_generator else ""
        yield f"The generator seldom draws {format_names(result.missing_classes)}, so adapt cannot teach those.{hint}"
    yield f"Bundle:  {result.out}"
    if result.sample_grid:
        yield f"Samples: {result.sample_grid}"
    yield from (f"Note:    {note}" for note in result.notes)


def format_import_result(result: api.ImportResult) -> Iterator[str]:
    yield from _format_networks(result)
    yield f"Bundle:     {result.out}{VERIFIED_SUFFIX if result.verified else ''}"
    yield from (f"Note:       {note}" for note in result.notes)


def format_inspection_result(result: api.InspectionResult) -> Iterator[str]:
    state = "adapted" if result.adapted else "not adapted"
    megabytes = sum(result.files.values()) / 1e6
    yield f"Bundle:     {result.folder}, {state}, format {result.format_version}, {megabytes:.1f} MB"
    yield from _format_networks(result)
    if pruning := result.pruning:
        threshold = f" under percentile {pruning.percentile:g} from layer {pruning.first_layer}"
        yield f"Fine-tuned: prune {pruning.mode}{'' if pruning.mode == PruneMode.NONE else threshold}"
    yield f"Exported:   {', '.join(result.precisions) or 'not yet'}"
    yield "Lineage:"
    yield from (f"  {number}. {_format_record(record)}" for number, record in enumerate(result.lineage, 1))


def format_shift_result(result: api.ShiftResult) -> Iterator[str]:
    yield f"Shifted {_format_image_count(result.images)} to domain {result.domain} in {result.out}."


def format_demo_result(result: api.DemoResult) -> Iterator[str]:
    yield f"Accuracy on {result.images} pen-drawn digits in false color:"
    yield f"  before  {result.before:6.1%}"
    yield f"  after   {result.after:6.1%}   from one shot, in {result.seconds} s on {result.device}"
    yield f"Files: {result.out}" if result.out else "Add --out DIR to keep the images, the bundle and its report."


def format_benchmark_result(result: api.BenchmarkResult) -> Iterator[str]:
    rows = [["Prediction", "Loading", "One image", "Images/s", "Peak memory"]]
    for run in result.backends:
        name = f"{run.backend} ({run.device}) in {run.precision}"
        times = [f"{run.load_seconds:.2f} s", f"{1e3 * run.image_seconds:.2f} ms"]
        rows.append([name, *times, f"{run.images_per_second:,.1f}", f"{run.peak_bytes / 1e9:.2f} GB"])
    yield from format_table(rows)
    if result.stages:
        rows = [["Adaptation", "Steps or images/s", "Estimated time", "Peak memory"]]
        for timing in result.stages:
            throughput = f"{1 / timing.unit_seconds:,.2f}" if timing.units > 2 and timing.unit_seconds else ""
            gpu_memory = f", GPU {timing.gpu_peak_bytes / 1e9:.2f} GB" if timing.gpu_peak_bytes else ""
            memory = f"{timing.peak_bytes / 1e9:.2f} GB{gpu_memory}"
            rows.append([timing.stage, throughput, f"{timing.full_seconds:,.1f} s", memory])
        yield ""
        yield from format_table([*rows, ["A default adapt", "", f"{result.adapt_seconds:,.1f} s", ""]])
    yield from _format_skip_reasons(result.skipped)


def format_diagnosis_result(result: api.DiagnosisResult) -> Iterator[str]:
    yield f"Machine:   {result.machine}"
    yield f"Driver:    {result.driver}"
    yield from (f"GPU:       {gpu}" for gpu in result.gpus)
    yield f"Libraries: {', '.join(f'{name} {version}' for name, version in result.versions.items())}"
    yield ""
    rows = []
    for finding in result.findings:
        rows.append([finding.status, finding.subject, finding.detail])
        if finding.fix:
            rows.append(["", "", f"Fix: {finding.fix}"])
    yield from format_table(rows, aligns_right=False)


def describe_failure(command: str, result: Any) -> str | None:
    """Return the error message if the `result` of a completed `command` requires exit status 1."""
    match command:
        case "adapt" if result.unreadable:
            return f"Unreadable files were left out: {result.unreadable}. One of them: {result.first_error}"
        case "predict" | "eval" if result.unreadable:
            total = result.images + result.unreadable
            return f"{result.unreadable} of {total} files could not be read. The first: {result.first_error}"
        case "verify" if not result.passed:
            return "A backend does not match PyTorch. Run 'sista-edge export' on the bundle and verify again."
        case "doctor" if not result.healthy:
            return "Something that is installed does not work. Its fix is listed above."
    return None


def format_table(rows: Sequence[Sequence[str]], *, aligns_right: bool = True) -> Iterator[str]:
    """Align `rows` as plain text, with no markup, wrapping or truncation. Column 0 is always left-aligned."""
    from rich import console, table, text  # slow to import, and `predict` prints no table

    grid = table.Table.grid(padding=(0, 2))
    for index in range(max(map(len, rows), default=0)):
        grid.add_column(justify="right" if index and aligns_right else "left", no_wrap=True)
    for row in rows:
        grid.add_row(*(text.Text(sanitize_line(cell)) for cell in row))
    for segments in console.Console(width=2**31).render_lines(grid, pad=False)[: len(rows)]:
        yield "".join(segment.text for segment in segments).rstrip()


def sanitize_line(line: str) -> str:
    """Replace control characters and line separators, so that a name cannot inject terminal escapes."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", "?", line)


def _format_record(record: Mapping[str, Any]) -> str:
    keys = ("method", "content", "images", "effort", "seed", "device", "held_out_accuracy")
    details = [f"{key.replace('_', ' ')} {record[key]}" for key in keys if record.get(key) is not None]
    details += [f"{key.removesuffix('_sha256')} {str(record[key])[:8]}" for key in record if key.endswith("_sha256")]
    if isinstance(guard := record.get("guard"), dict) and guard.get("objection"):
        details.append(f"the guard objected: {guard['objection']}")
    return ", ".join([f"{record.get('command')} (release {record.get('version')})", *details])


def _format_networks(result: api.ImportResult | api.InspectionResult) -> Iterator[str]:
    yield f"Classifier: {result.classifier or 'none yet'}"
    if result.classifier:
        yield f"Input:      {result.classifier.preprocessing}"
    yield f"Generator:  {result.generator or 'none, and adapt needs none'}"
    if result.generator or result.encoder:
        yield f"Encoder:    {result.encoder or 'none, and adapt needs none'}"


def _format_image_count(count: int) -> str:
    return "1 image" if count == 1 else f"{count} images"


def _describe_run(run: api.PredictionResult | api.EvaluationResult) -> str:
    return f"{_format_image_count(run.images)} with {run.backend} ({run.device}) in {run.precision}"


def _format_skip_reasons(skipped: Mapping[str, str]) -> Iterator[str]:
    return (f"Skipped {name}: {reason}" for name, reason in skipped.items())
