"""The Typer declarations. `run_command` forwards the parsed parameters to the API function of that name."""

import io
import signal
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Exit, Option, Typer

from sista_edge import __version__, options
from sista_edge.console import formatters
from sista_edge.console.execution import CommandGroup, handle_stdout_errors, run_command, run_predict
from sista_edge.options import MODEL_VARIABLE, Backend, ExportFormat, MethodName, PruneMode
from sista_edge.runtime.bundle.specs import INTERPOLATIONS
from sista_edge.runtime.system.host_memory import retain_freed_memory

# These are `Any` because mypy does not evaluate a computed Literal.
GraphPrecision: Any = Literal[*map(str, options.GRAPH_PRECISIONS)]
InferencePrecision: Any = Literal[*map(str, options.INFERENCE_PRECISIONS)]
SamplingPrecision: Any = Literal[*map(str, options.SAMPLING_PRECISIONS)]
TrainingPrecision: Any = Literal[*map(str, options.TRAINING_PRECISIONS)]
Interpolation: Any = Literal[*INTERPOLATIONS]
Domain = Literal["A", "B", "C", "false-colour", "low-light", "haze", "noise"]  # `SHIFTS` imports OpenCV

# A model is a string, because Path would turn `./digits` into `digits`.
BundleName = Annotated[str | None, Option(envvar=MODEL_VARIABLE, help="A bundle directory, or 'digits'.")]
MODEL_HELP = "A bundle directory, 'digits', a checkpoint, or a timm name or hub id such as resnet50.a1_in1k."
ModelName = Annotated[str | None, Option(envvar=MODEL_VARIABLE, help=MODEL_HELP)]
Data = Annotated[Path, Argument(help="A directory of class directories, or a CSV of path and label.")]
TablePath = Annotated[Path | None, Option(help="Write a row per image to this .csv or .jsonl file.")]
BundlePath = Annotated[Path, Option(help="Directory for the new bundle.")]
ImageDirectory = Annotated[Path, Option(help="A new directory for the PNG files.")]
Prune = Annotated[PruneMode | None, Option(help="Percentile pruning of the generator.")]
RunnerBackend = Annotated[Backend, Option(help="Runs the classifier.")]
RunnerPrecision = Annotated[InferencePrecision, Option(help="auto (never int8), or one that was exported.")]
SamplerBackend = Annotated[Backend, Option(help="Runs the generator.")]
SamplerPrecision = Annotated[SamplingPrecision, Option(help="bf16 needs PyTorch; fp16 a compiled sampler.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
BatchSize = Annotated[int | None, Option(help="Images per batch. The default depends on the input size.")]
CameraRange = Annotated[str | None, Option(help="Of 16-bit files: bits (12) or black-white (7000-9000).")]
Seed = Annotated[int, Option(help="On a CPU, the same seed gives the same result.")]
Export = Annotated[bool, Option(help="Export the classifier to ONNX and verify it.")]
Force = Annotated[bool, Option("--force", help="Replace an earlier result at --out.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
METHOD_HELP = (
    "--shot: twins (default), sista, noshot, bn. "
    "--target: twins-cluster (default), twins-dapl (default with a generator), dapl, nrc, bn."
)
SOURCES_HELP = "Images, directories, quoted patterns, videos, camera:N, URLs, or - for a list on stdin."
CLASSIFIER_HELP = "A timm architecture (resnet18), pretrained name or hub id, or a bundle to keep it from."
GAN_SIZE_HELP = "The GAN's size: 32, 64, 128, 256, 512 or 1024. By default 32, or a kept classifier's."
CLASSES_HELP = "In output order: cat,dog, a text, CSV or JSON file, or a directory of class directories."

# Rich's help layout would split the lists of choices in mid-word.
app = Typer(cls=CommandGroup, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _format_epilog(*examples: str) -> str:
    return "\n\n".join(f"\b\nExample: sista-edge {line}" for line in examples)  # \b disables wrapping


def _add_command(*examples: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that registers the command whose name starts each of `examples`."""
    return app.command(examples[0].split()[0], epilog=_format_epilog(*examples))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise Exit


@app.callback(epilog=_format_epilog("demo", "adapt --shot img.png", "predict photos/ --model adapted"))
def declare_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Adapt an image classifier to a new domain from one unlabeled image."""


@_add_command(
    "adapt --shot fog.jpg --model resnet50.a1_in1k",
    "adapt --shot img.png --model my-bundle --source-data photos/ --out night",
    "adapt --target day-one/ --model night --out night-2",
)
@retain_freed_memory()
def adapt(
    context: Context,
    shot: Annotated[list[Path] | None, Option(help="Target image(s): file or directory. Repeatable.")] = None,
    target: Annotated[Path | None, Option(help="A directory of many unlabeled target images.")] = None,
    source_data: Annotated[Path | None, Option(help="Source-domain images. Labels are optional.")] = None,
    validation: Annotated[Path | None, Option(help="Labeled target images that accept or refuse the result.")] = None,
    model: ModelName = None,
    out: BundlePath = Path("adapted"),
    method: Annotated[MethodName | None, Option(help=METHOD_HELP)] = None,
    prune: Prune = None,
    seed: Seed = 0,
    steps: Annotated[int | None, Option(help="Steps for the generator or else the input adapter.")] = None,
    samples: Annotated[int | None, Option(help="Synthetic target images to learn from.")] = None,
    epochs: Annotated[int | None, Option(help="Passes over those images, or rounds of DAPL.")] = None,
    balanced: Annotated[bool, Option("--balanced", help="DAPL assumes equally frequent classes.")] = False,
    camera_range: CameraRange = None,
    guard: Annotated[bool, Option(help="Keep the initial classifier if adapting would not help.")] = True,
    export: Export = True,
    backend: SamplerBackend = Backend.AUTO,
    precision: SamplerPrecision = "auto",
    device: Device = "auto",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Adapt a classifier to a shot or a directory. The result is exported and verified."""
    run_command(context, formatters.format_adaptation_result)


@_add_command(
    "predict photos/ --model adapted --out labels.csv",
    "predict 'day-*/**/*.jpg' --model adapted --out part-2.csv --shard 2/4 --resume",
    "predict clip.mp4 --model adapted --top-k 3 --annotate labeled",
    "predict camera:0 --model adapted --every 10",
)
def predict(
    context: Context,
    sources: Annotated[list[str], Argument(help=SOURCES_HELP)],
    model: ModelName = None,
    out: TablePath = None,
    top_k: Annotated[int, Option(help="The number of most probable classes per row.")] = 1,
    annotate: Annotated[Path | None, Option(help="A new directory for captioned copies.")] = None,
    resume: Annotated[bool, Option("--resume", help="Keep the rows of --out, and add the rest.")] = False,
    shard: Annotated[str | None, Option(help="i/n: process shard i of n of the files.")] = None,
    every: Annotated[int, Option(help="Take every Nth frame of a video, camera or stream.")] = 1,
    limit: Annotated[int | None, Option(help="Stop after this many images.")] = None,
    camera_range: CameraRange = None,
    backend: RunnerBackend = Backend.AUTO,
    precision: RunnerPrecision = "auto",
    device: Device = "auto",
    batch_size: BatchSize = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Label images and video. Without --out, the rows go to standard output as CSV."""
    run_predict(context)


@_add_command("eval labeled/ --model adapted", "eval labels.csv --model adapted --compare digits --plot matrix.png")
def eval(
    context: Context,
    data: Data,
    model: ModelName = None,
    compare: Annotated[str | None, Option(help="A second model, to show beside the first.")] = None,
    out: TablePath = None,
    plot: Annotated[Path | None, Option(help="Draw the confusion matrix in this .png or .svg file.")] = None,
    camera_range: CameraRange = None,
    backend: RunnerBackend = Backend.AUTO,
    precision: RunnerPrecision = "auto",
    device: Device = "auto",
    batch_size: BatchSize = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Measure accuracy on labeled images, overall and per class."""
    run_command(context, formatters.format_evaluation_result)


@_add_command("sample --model adapted --out samples --count 100")
@retain_freed_memory()
def sample(
    context: Context,
    out: ImageDirectory,
    model: BundleName = None,
    count: Annotated[int | None, Option(help="The number of images; 64 if not given.")] = None,
    latents: Annotated[Path | None, Option(help="A .npy file with one latent per row.")] = None,
    condition: Annotated[int | None, Option(help="The class index, for a conditional generator.")] = None,
    prune: Prune = None,
    seed: Seed = 0,
    backend: SamplerBackend = Backend.AUTO,
    precision: SamplerPrecision = "auto",
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Write images from a bundle's generator."""
    run_command(context, formatters.format_sampling_result)


@_add_command("export --model adapted --format tensorrt --precision fp16")
@retain_freed_memory()
def export(
    context: Context,
    model: BundleName = None,
    out: Annotated[Path | None, Option(help="Export into a copy of the bundle, in this directory.")] = None,
    format: Annotated[ExportFormat, Option(help="tensorrt also builds engines.")] = ExportFormat.ONNX,
    precision: Annotated[GraphPrecision, Option(help="Of the exported graphs.")] = "fp32",
    calibration: Annotated[Path | None, Option(help="Images for int8, instead of generated ones.")] = None,
    device: Device = "auto",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Compile to verified ONNX graphs or TensorRT engines. Covers the classifier and pruned generator."""
    run_command(context, formatters.format_export_result)


@_add_command("verify --model adapted")
@retain_freed_memory()
def verify(
    context: Context,
    model: BundleName = None,
    backend: RunnerBackend = Backend.AUTO,
    precision: RunnerPrecision = "auto",
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Compare each backend with PyTorch, at several batch sizes."""
    run_command(context, formatters.format_verification_result)


@_add_command("train labeled/ --classifier resnet18.a1_in1k --no-gan --out my-bundle")
@retain_freed_memory()
def train(
    context: Context,
    data: Data,
    out: BundlePath,
    size: Annotated[int | None, Option(help=GAN_SIZE_HELP)] = None,
    classifier: Annotated[str | None, Option(help=CLASSIFIER_HELP)] = None,
    classifier_size: Annotated[int | None, Option(help="The classifier's input size, if it differs.")] = None,
    generator: Annotated[str | None, Option(help="A trained StyleGAN2: a checkpoint or a bundle.")] = None,
    gan: Annotated[bool, Option(help="Also train a StyleGAN2. adapt works without one.")] = True,
    width: Annotated[int | None, Option(help="Channels of the GAN's widest layer.")] = None,
    camera_range: CameraRange = None,
    effort: Annotated[float | None, Option(help="Scales all step counts: 1, or size / 32 on a GPU.")] = None,
    precision: Annotated[TrainingPrecision, Option(help="bf16 is mixed precision.")] = "auto",
    seed: Seed = 0,
    export: Export = True,
    device: Device = "auto",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Train a source bundle on labeled images. After an interruption, the same command resumes."""
    run_command(context, partial(formatters.format_training_result, trains_generator=generator is None))


@_add_command("import --classifier smile.pt --arch resnet50 --classes no,yes --out faces")
def import_(
    context: Context,
    out: BundlePath,
    model: Annotated[str | None, Option(help="A bundle to take the other networks from.")] = None,
    generator: Annotated[str | None, Option(help="StyleGAN2: rosinality's .pt or NVIDIA's .pkl.")] = None,
    encoder: Annotated[Path | None, Option(help="A pSp or e4e checkpoint.")] = None,
    classifier: Annotated[str | None, Option(help="A timm name, a hub id or a checkpoint.")] = None,
    arch: Annotated[str | None, Option(help="If not in the file: resnet50 or torchvision:resnet50.")] = None,
    classes: Annotated[str | None, Option(help=CLASSES_HELP)] = None,
    size: Annotated[int | None, Option(help="The classifier's input size.")] = None,
    mean: Annotated[str | None, Option(help="Its normalization, such as 0.485,0.456,0.406.")] = None,
    std: Annotated[str | None, Option(help="Such as 0.229,0.224,0.225.")] = None,
    crop: Annotated[float | None, Option(help="Its center crop: 0.875 for 224 out of 256.")] = None,
    squash: Annotated[bool, Option("--squash", help="Resize the whole frame to a square.")] = False,
    interpolation: Annotated[Interpolation | None, Option(help="Its resampling filter.")] = None,
    export: Export = True,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Make a source bundle from your own networks. No code in their files is run."""
    run_command(context, formatters.format_import_result)


@_add_command("inspect adapted")
def inspect(
    context: Context,
    bundle: Annotated[str | None, Argument(help="The same as --model.")] = None,
    model: BundleName = None,
    as_json: Json = False,
) -> None:
    """Describe a bundle, and the commands that made it."""
    run_command(context, formatters.format_inspection_result, model=bundle or model, bundle=None)


@_add_command("shift labeled/ --domain C --out sketches")
def shift(
    context: Context,
    source: Annotated[Path, Argument(help="An image, or a directory to search.")],
    domain: Annotated[Domain, Option(case_sensitive=False, help="A, B and C are from the paper.")],
    out: ImageDirectory,
    seed: Seed = 0,
    camera_range: CameraRange = None,
    as_json: Json = False,
) -> None:
    """Copy images into a synthetic domain, to try adaptation on."""
    run_command(context, formatters.format_shift_result)


@_add_command("demo --out demo")
@retain_freed_memory()
def demo(
    context: Context,
    out: Annotated[Path | None, Option(help="A directory to keep the shot, images and bundle in.")] = None,
    seed: Seed = 0,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Adapt the built-in model to one false-colour digit. Shows the accuracy before and after."""
    run_command(context, formatters.format_demo_result)


@_add_command("bench --model my-bundle")
@retain_freed_memory()
def bench(
    context: Context,
    model: BundleName = None,
    backend: RunnerBackend = Backend.AUTO,
    precision: RunnerPrecision = "auto",
    stages: Annotated[bool, Option(help="Time the stages of adapt too, on a brief run.")] = True,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Time a bundle on this machine. Covers prediction on each backend, and the stages of adapt."""
    run_command(context, formatters.format_benchmark_result)


@_add_command("doctor")
def doctor(context: Context, as_json: Json = False) -> None:
    """Check the hardware, libraries and backends. Runs a tiny model on each, and lists the fixes."""
    run_command(context, formatters.format_diagnosis_result)


def main() -> None:
    # SIGTERM unwinds the stack as SIGINT does, so that temporary files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    warnings.filterwarnings("ignore", module="PIL")  # the decoder has its own limits and messages
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # file names need not be UTF-8
    with handle_stdout_errors():
        app(prog_name="sista-edge")
