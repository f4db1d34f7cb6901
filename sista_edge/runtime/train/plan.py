"""The options of `train`, resolved into the networks to reuse, the networks to train, and the data split."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import timm
import torch

from sista_edge.errors import UsageError
from sista_edge.options import PathLike, check_range
from sista_edge.runtime.bundle.specs import GAN_SIZES, MAX_WIDTH, CameraRange, ClassifierSpec, GanSpec, Preprocessing
from sista_edge.runtime.bundle.storage import Bundle, check_outside_source
from sista_edge.runtime.importers import components
from sista_edge.runtime.importers.classifiers import load_backbone
from sista_edge.runtime.importers.components import BundleComponents, is_bundle
from sista_edge.runtime.importers.hub import is_published, read_published
from sista_edge.runtime.importers.preprocessing import resolve_preprocessing
from sista_edge.runtime.importers.stock_checks import check_model_arguments
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.system.torch_config import is_cuda
from sista_edge.runtime.train.dataset import DataSplit, read_evaluation_split, read_training_split
from sista_edge.runtime.train.stages import Schedule, choose_schedule

DEFAULT_SIZE = 32
MAX_AUTOMATIC_GAN_SIZE = 64  # a larger GAN takes hours on a GPU and days on a CPU, so it requires `size`
TIMM_INPUT_SIZE = 224  # of a randomly initialized timm architecture, if there is no GAN


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """`plan_training` chooses the values that are None. An invalid value raises `UsageError`."""

    data: Path
    output_directory: Path
    classifier: PathLike | None = None  # a timm architecture, a pretrained backbone, or a bundle to reuse
    classifier_size: int | None = None
    generator: PathLike | None = None  # a checkpoint or a bundle to reuse
    uses_gan: bool = True
    gan_size: int | None = None
    gan_width: int | None = None  # channels at 4×4
    camera_range: CameraRange | None = None
    effort: float | None = None  # multiplies the step count of every stage
    seed: int = 0
    force: bool = False  # allows an existing `output_directory` to be replaced

    def __post_init__(self) -> None:
        if self.gan_size not in (None, *GAN_SIZES):
            raise UsageError(f"`size` must be one of {', '.join(map(str, GAN_SIZES))}, not {self.gan_size}.")
        check_range("classifier_size", self.classifier_size, 8, 4096)
        check_range("width", self.gan_width, 8, MAX_WIDTH)
        check_range("effort", self.effort, 0.0001, 10_000)
        has_gan_shape = self.gan_size is not None or self.gan_width is not None
        if not self.uses_gan and (self.generator is not None or has_gan_shape):
            raise UsageError(
                "`generator`, `size` and `width` apply to the GAN. With `gan=False`, use `classifier_size`."
            )
        if self.generator is not None and has_gan_shape:
            raise UsageError("`generator` is reused with its own size and width. Omit `size` and `width`.")


@dataclass(frozen=True)
class TrainingPlan:
    options: TrainingOptions
    reused_components: BundleComponents
    classifier: Classifier
    classifier_schedule: Schedule | None  # None if the classifier is reused
    gan: GanSpec | None  # None if the generator is reused, or if there is none
    split: DataSplit
    effort: float


def plan_training(options: TrainingOptions, device: torch.device) -> TrainingPlan:
    """List the examples and create or load the classifier. `device` determines the default effort."""
    classifier_bundle = _open_classifier_bundle(options)
    reused = BundleComponents() if options.generator is None else components.import_generator(options.generator)
    gan = _choose_gan_spec(options, classifier_bundle) if options.uses_gan and not reused.generator else None
    if options.generator is not None and is_bundle(options.generator):
        check_outside_source(options.output_directory, Bundle.open(options.generator).directory)

    if classifier_bundle:
        check_outside_source(options.output_directory, classifier_bundle.directory)
        reused = components.load_bundle_classifier(classifier_bundle)
        assert reused.classifier is not None
        classifier = reused.classifier
        schedule = None
        split = read_evaluation_split(options.data, classifier.spec.classes)
        if len(split.class_counts) == len(classifier.spec.classes):
            class_counts = tuple(split.class_counts[name] for name in classifier.spec.classes)
            classifier.spec = replace(classifier.spec, class_counts=class_counts)
        reused |= BundleComponents(notes=(_format_reuse_note(options.data, split),))
    else:
        split = read_training_split(options.data)
        gan_spec = reused.generator.spec if reused.generator else gan
        classifier, schedule = _create_classifier(options, split.class_counts, gan_spec.size if gan_spec else None)

    classifier.spec = classifier.spec.with_camera_range(options.camera_range)
    effort = options.effort or (gan.size / 32 if gan and is_cuda(device) else 1.0)
    return TrainingPlan(options, reused, classifier, schedule, gan, split, effort)


def _open_classifier_bundle(options: TrainingOptions) -> Bundle | None:
    """Return the bundle whose classifier is reused, or None if `options.classifier` names no bundle."""
    name = options.classifier
    if name is None or not is_bundle(name):
        return None
    if isinstance(name, str) and timm.is_model(name):
        if Path(name).resolve() == options.output_directory.resolve():
            return None  # the output of an earlier run, named after its architecture
        raise UsageError(
            f"'{name}' is both a bundle and a timm architecture. Write ./{name} to reuse the bundle's "
            "classifier, or rename the bundle."
        )
    if not options.uses_gan:
        raise UsageError(f"With `gan=False` and the bundle {name}, there is nothing to train. Use 'sista-edge adapt'.")
    if options.generator is not None:
        raise UsageError(f"With `generator` and the bundle {name}, there is nothing to train. Use 'sista-edge import'.")
    if options.classifier_size:
        raise UsageError(f"The classifier of {name} is reused with its own input size. Omit `classifier_size`.")
    return Bundle.open(name)


def _choose_gan_spec(options: TrainingOptions, classifier_bundle: Bundle | None) -> GanSpec:
    size = options.gan_size or (_choose_gan_size(classifier_bundle) if classifier_bundle else DEFAULT_SIZE)
    if options.gan_width or size < 256:
        return GanSpec.create_tapered(size, options.gan_width or 3 * size)
    return GanSpec.create_config_f(size)


def _choose_gan_size(classifier_bundle: Bundle) -> int:
    """Return the GAN size nearest to the classifier's input size, on a log scale."""
    input_size = classifier_bundle.classifier.preprocessing.size
    size = min(GAN_SIZES, key=lambda candidate: abs(math.log(candidate / input_size)))
    if size > MAX_AUTOMATIC_GAN_SIZE:
        raise UsageError(
            f"The classifier takes {input_size}×{input_size} images, and a GAN of that size takes hours on a "
            f"GPU. adapt needs none: pass it the images as `source_data`. To train one, add `size={size}`."
        )
    return size


def _format_reuse_note(data: Path, split: DataSplit) -> str:
    if not split.class_counts:
        return f"No subdirectory of {data} is named after a class, so its images were treated as unlabeled."
    return "The classifier was reused. If it was trained on these images, the held-out accuracy is too high."


def _create_classifier(
    options: TrainingOptions, class_counts: Counter[str], gan_size: int | None
) -> tuple[Classifier, Schedule]:
    """Initialize a bare architecture at random. A tag, hub id or model directory loads a backbone."""
    name = str(options.classifier or "")
    fallback_size = DEFAULT_SIZE if name in ("", "convnet6") else TIMM_INPUT_SIZE
    preprocessing = Preprocessing(options.classifier_size or min(gan_size or fallback_size, 256))
    name = name or ("convnet6" if preprocessing.size <= 64 else "resnet18")
    if Path(name).is_file():
        raise UsageError(f"Import {name} first with 'sista-edge import', then pass that bundle as `classifier`.")

    backbone = None
    if not (name.isidentifier() and timm.is_model(name)):
        if not is_published(name):
            raise UsageError(f"timm has no model named '{name}', and it is no bundle or hub id. Try resnet18.")
        backbone = read_published(name)
        # A center crop could exclude the labeled object, so the whole frame is resized.
        pretraining = resolve_preprocessing(backbone.settings, {"crop": 1.0, "keep_aspect": False})
        size = options.classifier_size or min(pretraining.size, 2 * (gan_size or pretraining.size))
        preprocessing = Preprocessing(size, pretraining.mean, pretraining.std)

    classes, counts = zip(*sorted(class_counts.items()), strict=True)
    try:
        spec = ClassifierSpec(backbone.architecture if backbone else name, classes, preprocessing, counts)
    except (TypeError, ValueError) as error:
        raise UsageError(f"`classifier` {name}: {error}.") from error
    classifier = Classifier(spec)
    classifier.check_input_size()
    if backbone:
        check_model_arguments(backbone.model_arguments, classifier.network, name)
        load_backbone(classifier, backbone)
    return classifier, choose_schedule(classifier, is_pretrained=backbone is not None)
