"""The settings of a method for the options of `adapt`, with or without a generator. An unused option is refused."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from sista_edge.errors import UsageError
from sista_edge.options import ExecutionConfig, MethodName, PruneMode, check_range
from sista_edge.runtime.adapt.content import ContentKind
from sista_edge.runtime.adapt.content.classifier_inversion import BATCH_SIZE, Synthesis
from sista_edge.runtime.adapt.content.directory import SourceImages
from sista_edge.runtime.adapt.inputs import InputPaths
from sista_edge.runtime.adapt.learners import Identity, Learner
from sista_edge.runtime.adapt.learners.batch_norm import ShotStatistics
from sista_edge.runtime.adapt.learners.clustering import Clustering
from sista_edge.runtime.adapt.learners.distillation import Distillation
from sista_edge.runtime.adapt.learners.downscaling import Downscaling
from sista_edge.runtime.adapt.learners.restoration import Restoration
from sista_edge.runtime.adapt.learners.twin_labels import TwinLabels
from sista_edge.runtime.adapt.methods import InputKind, Method, create_method
from sista_edge.runtime.adapt.stage import MAX_SAMPLES, MAX_STEPS, MIN_SAMPLES, Overrides
from sista_edge.runtime.adapt.style.search import StyleSearch
from sista_edge.runtime.bundle.specs import CameraRange
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_classifier
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.profile import choose_crop_size, profile_classifier
from sista_edge.runtime.system.torch_config import CPU

# The settings where no generator is used.
CROP_SIZE = 128
FEATURE_CROP_SIZE = 160
MIN_VIEWS_PER_CLASS = 16  # for training on labels, which would forget a class that it does not see
# Budgets are the total forward cost of a stage, in multiply-accumulates. They do not depend on the machine.
SYNTHESIS_BUDGET = 0.9e12
SYNTHESIS_STEP_RANGE = (10, 80)
SYNTHESIS_IMAGE_RANGE = (8, 384)
MIN_SYNTHESIS_COST = 2.5e7  # below this, the per-step overhead dominates
PRIOR_PIXEL_COUNT = 192 * 128**2
SAMPLE_RANGE = (160, 2400)
HELD_OUT_COUNTS = {ContentKind.SOURCE_DATA: 96, ContentKind.SYNTHESIZED: 32}
DISTILLATION_BUDGET = 1.3e12
LABEL_BUDGET = 1.8e12
RESTORATION_STEPS = {ContentKind.SOURCE_DATA: 500, ContentKind.SYNTHESIZED: 1500}


@dataclass(frozen=True)
class AdaptationPlan:
    name: MethodName
    method: Method
    is_continuation: bool  # whether it starts from the bundle's adapted classifier, not from the source's


@dataclass(frozen=True)
class AdaptationJob:
    """The parsed options of `adapt`."""

    model: str
    bundle: Bundle
    paths: InputPaths
    plan: AdaptationPlan
    out: Path
    config: ExecutionConfig
    camera_range: CameraRange | None = None
    seed: int = 0
    export: bool = True
    force: bool = False


def create_plan(bundle: Bundle, paths: InputPaths, name: MethodName | None, overrides: Overrides) -> AdaptationPlan:
    """Return the method `name`, or the default for `paths`, with the settings for `bundle` and `overrides`.

    Raise `UsageError` if the method does not take `paths`, or if an override is out of range or has no effect.
    Raise `BundleError` if the method needs a generator that `bundle` lacks.
    """
    name = name or _get_default_method(bundle, paths)
    method = create_method(name, bundle.manifest.gan, len(bundle.classifier.classes))
    _check_inputs(name, method, paths)
    is_continuation = len(method.learners) > 1 and bundle.is_adapted
    if is_continuation:
        method = method.skip_first_learner()
    method = _select_content(method, paths, bundle)
    description = f"`method={name!r}`" + (" on an adapted bundle" if is_continuation else "")
    _check_overrides(description, method, paths, overrides)
    return AdaptationPlan(name, method.with_overrides(overrides), is_continuation)


def _get_default_method(bundle: Bundle, paths: InputPaths) -> MethodName:
    if paths.target is None:
        return MethodName.TWINS
    # DAPL needs source images of every class, and more steps than a large network can afford.
    suits_dapl = bundle.manifest.gan is not None or bundle.classifier.is_convnet6
    return MethodName.TWINS_DAPL if suits_dapl else MethodName.TWINS_CLUSTER


def _check_inputs(name: MethodName, method: Method, paths: InputPaths) -> None:
    if paths.shots and paths.target is not None:
        raise UsageError("Pass `shot` or `target`, not both. To use both, adapt to the shot first.")
    target_kind = InputKind.TARGET if paths.target else None
    if (InputKind.SHOT if paths.shots else target_kind) not in method.inputs:
        parameters = " or ".join(f"`{kind}`" for kind in method.inputs if kind)
        raise UsageError(f"`method={name!r}` takes its images from {parameters}.")


def _select_content(method: Method, paths: InputPaths, bundle: Bundle) -> Method:
    """Prefer source images to the generator, and that to synthesis. DAPL uses both of the first two."""
    has_generator = bundle.manifest.gan is not None
    if method.needs_generator and not has_generator:
        raise bundle.create_missing_error("generator")
    if has_generator and (paths.source_data is None or method.uses_source_labels or method.needs_generator):
        return method
    with torch.random.fork_rng([]):
        classifier = load_classifier(bundle, CPU, bundle.source_classifier_file)
    kind = ContentKind.SYNTHESIZED if paths.source_data is None else ContentKind.SOURCE_DATA
    used_source_data = any(record.get("content") == ContentKind.SOURCE_DATA for record in bundle.manifest.provenance)
    return _remove_generator(method, classifier, kind, used_source_data and method.find_stage(Identity) is not None)


def _check_overrides(description: str, method: Method, paths: InputPaths, overrides: Overrides) -> None:
    check_range("steps", overrides.steps, 1, MAX_STEPS)
    check_range("samples", overrides.samples, MIN_SAMPLES, MAX_SAMPLES)
    check_range("epochs", overrides.epochs, 1, 1000)
    effective_options = {option for stage in method.stages for option in stage.options}
    replays_samples = method.uses_source_labels and paths.source_data is None
    if not method.uses_generator or method.uses_sampler or replays_samples:
        effective_options.add("samples")
    if not method.needs_generator:
        effective_options.add("source_data")
    given_options = asdict(overrides) | {"source_data": paths.source_data}
    for option in ("prune", "steps", "samples", "epochs", "balanced", "source_data"):
        if given_options[option] not in (None, False, PruneMode.NONE) and option not in effective_options:
            condition = "" if method.uses_generator else " where no generator is used"
            raise UsageError(f"`{option}` has no effect on {description}{condition}. Leave it out.")


def _remove_generator(
    method: Method, classifier: Classifier, kind: ContentKind, continues_from_source_data: bool
) -> Method:
    """Return `method` with content of `kind` and the operator search, scaled to the cost of `classifier`."""
    is_synthesized = kind is ContentKind.SYNTHESIZED
    crop_size = choose_crop_size(classifier, CROP_SIZE)
    cost = profile_classifier(classifier.with_input_size(crop_size)).cost
    label_view_count = _clamp_count(LABEL_BUDGET / cost, SAMPLE_RANGE)
    has_many_classes = label_view_count < MIN_VIEWS_PER_CLASS * len(classifier.spec.classes)
    is_convnet6 = classifier.spec.is_convnet6
    learner = method.learners[0].remove_generator_twins()
    sample_count = method.sample_count
    refinements: tuple[Learner, ...] = ()
    if learner.uses_style and not is_convnet6:  # convnet6 is cheap enough for the much longer Twins schedule
        restoration = Restoration(epochs=1, steps=RESTORATION_STEPS[kind])
        if is_synthesized:  # training the classifier on synthesized images lowers its accuracy on real ones
            learner = restoration
        elif has_many_classes:
            crop_size = choose_crop_size(classifier, FEATURE_CROP_SIZE)
            cost = profile_classifier(classifier.with_input_size(crop_size)).cost
            learner = Distillation(epochs=1, restoration=restoration, crop_size=crop_size)
            sample_count = _clamp_count(DISTILLATION_BUDGET / cost, SAMPLE_RANGE)
        else:
            learner = TwinLabels(epochs=1, crop_size=crop_size)
            sample_count = label_view_count
    # Distillation leaves statistics that no longer describe its activations.
    is_distilled = isinstance(learner, Distillation) or (has_many_classes and continues_from_source_data)
    fits_statistics = (method.learns_style or method.find_stage(Clustering)) and not is_distilled
    if fits_statistics and not is_convnet6 and classifier.get_norm_layers():
        # Training on twins has already moved the statistics to a fitted style.
        statistics = ShotStatistics(max_styled_momentum=0.3) if isinstance(learner, TwinLabels) else ShotStatistics()
        refinements = (Downscaling(), statistics) if isinstance(learner, Restoration) else (statistics,)
    return replace(
        method,
        content=_choose_synthesis(cost, crop_size, is_convnet6) if is_synthesized else SourceImages(),
        # A shot's saturation is mostly its subject's, and an adapter that undid it would distort every color.
        style_stages=(StyleSearch(discarded_operators=("saturation",) if isinstance(learner, Restoration) else ()),),
        learners=(learner, *refinements, *method.learners[1:]),
        held_out_count=method.held_out_count if is_convnet6 else HELD_OUT_COUNTS[kind],
        sample_count=sample_count,
        prune=PruneMode.NONE,
    )


def _choose_synthesis(cost: float, size: int, is_convnet6: bool) -> Synthesis:
    image_steps = SYNTHESIS_BUDGET / max(cost, MIN_SYNTHESIS_COST)
    steps = _clamp_count(math.sqrt(image_steps / 3), SYNTHESIS_STEP_RANGE)
    image_count = _clamp_count(BATCH_SIZE * round(image_steps / steps / BATCH_SIZE), SYNTHESIS_IMAGE_RANGE)
    prior_count = 0 if is_convnet6 else min(SYNTHESIS_IMAGE_RANGE[1], PRIOR_PIXEL_COUNT // size**2)
    return Synthesis(image_count, prior_count, steps, size)


def _clamp_count(value: float, bounds: tuple[int, int]) -> int:
    low, high = bounds
    return max(low, min(high, round(value)))
