"""The `import` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sista_edge import __version__
from sista_edge.errors import UsageError
from sista_edge.export.classifier_export import export_verified_graph
from sista_edge.export.verification.images import VerificationImages
from sista_edge.options import PathLike
from sista_edge.progress import Progress, ProgressCallback, Stage
from sista_edge.runtime.bundle.manifest import CLASSIFIER_GRAPH, DISCRIMINATOR, ENCODER
from sista_edge.runtime.bundle.specs import ClassifierSpec, GanSpec
from sista_edge.runtime.bundle.storage import Bundle, check_destination, check_outside_source, write_bundle
from sista_edge.runtime.importers import components as importer
from sista_edge.runtime.importers.classifiers import ClassifierOptions
from sista_edge.runtime.importers.components import BundleComponents, is_bundle
from sista_edge.runtime.importers.preprocessing import ChannelValues, parse_preprocessing_overrides
from sista_edge.runtime.infer.onnx_runner import require_onnxruntime
from sista_edge.runtime.system.torch_config import CPU, use_seed


@dataclass(frozen=True)
class ImportResult:
    out: Path
    classifier: ClassifierSpec | None
    generator: GanSpec | None
    discriminator: bool
    encoder: str | None  # "psp", "e4e", or "trained" for an encoder from `train`
    verified: bool
    notes: tuple[str, ...]


def import_(
    *,
    out: PathLike,
    model: PathLike | None = None,
    generator: PathLike | None = None,
    encoder: PathLike | None = None,
    classifier: PathLike | None = None,
    arch: str | None = None,
    classes: PathLike | Sequence[str] | None = None,
    size: int | None = None,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    crop: float | None = None,
    squash: bool = False,
    interpolation: str | None = None,
    export: bool = True,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> ImportResult:
    """Write a source bundle to `out` from `classifier`, `generator` and `encoder`.

    The bundle `model` supplies the networks that are not given. `arch`, `classes` and the preprocessing
    options (`size` to `interpolation`) supply or override the metadata saved with `classifier`.
    Raise `UsageError` if no network is given, or an option is invalid or contradicts that metadata,
    and `SistaError` if a checkpoint is corrupt or its network is not supported.
    """
    reporter = Progress.from_callback(progress)
    if generator is None and encoder is None and classifier is None:
        raise UsageError("There is nothing to import. Set `generator`, `encoder` or `classifier`.")
    overrides = parse_preprocessing_overrides(
        size=size, mean=mean, std=std, crop=crop, squash=squash, interpolation=interpolation
    )
    if (arch or classes or overrides) and (classifier is None or is_bundle(classifier)):
        raise UsageError(
            "`arch`, `classes` and the preprocessing options apply only if `classifier` is a checkpoint "
            "or a published model. Omit them."
        )
    out = Path(out)
    check_destination(out, force=force)
    for source in (model, generator, classifier):
        if source is not None and is_bundle(source):
            check_outside_source(out, Bundle.open(source).directory)
    if export and (classifier or model):
        require_onnxruntime(", or use `export=False`")

    with use_seed(0, CPU):
        components = BundleComponents() if model is None else importer.load_bundle_components(Bundle.open(model))
        if classifier is not None:
            with reporter.report_stage(Stage.IMPORT_CLASSIFIER):
                components |= importer.import_classifier(classifier, ClassifierOptions(arch, classes, overrides))
        if generator is not None:
            with reporter.report_stage(Stage.IMPORT_GENERATOR):
                components |= importer.import_generator(generator)
        if encoder is not None:
            with reporter.report_stage(Stage.IMPORT_ENCODER):
                components |= importer.import_encoder(Path(encoder), components.generator)
        components.check_code_shape()
        contents = dict(components.contents)
        if export and components.classifier:
            images = VerificationImages.from_sampler(None, components.classifier)
            contents[CLASSIFIER_GRAPH] = export_verified_graph(components.classifier, images, reporter)
    manifest = components.create_manifest({"command": "import", "version": __version__})
    write_bundle(out, manifest, contents, force=force)
    default_encoder_kind = "trained" if ENCODER in contents else None
    return ImportResult(
        out=out,
        classifier=manifest.classifier,
        generator=manifest.gan,
        discriminator=DISCRIMINATOR in contents,
        encoder=manifest.encoder.kind if manifest.encoder else default_encoder_kind,
        verified=CLASSIFIER_GRAPH in contents,
        notes=components.notes,
    )
