"""Running a method's stages: content, style, then each learner with the guard after it."""

from dataclasses import dataclass, replace
from functools import partial

from sista_edge.errors import SistaError
from sista_edge.kernels.prune import prune
from sista_edge.options import PruneMode
from sista_edge.progress import Stage
from sista_edge.runtime.adapt.content import ContentKind
from sista_edge.runtime.adapt.estimators import Evidence
from sista_edge.runtime.adapt.finishing import Finisher
from sista_edge.runtime.adapt.guard import Guard, ValidationResult
from sista_edge.runtime.adapt.learners import LearnerContext, LearnerOutput, PipelineState
from sista_edge.runtime.adapt.learners.pseudo_labels import Selection
from sista_edge.runtime.adapt.methods import Method
from sista_edge.runtime.adapt.stage import DIVERGENCE_MESSAGE, AdaptationContext
from sista_edge.runtime.adapt.style import DomainModel
from sista_edge.runtime.adapt.style.random_styles import MixedStyle
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.optim.steps import is_finite

# Of the learner's fraction of random styles. The fitted style understates a real shift, but with more random twins
# their gain would hide a loss on it.
GUARD_RANDOM_STYLE_RATIO = 0.25
IDENTITY_STYLE_REASON = (
    "the style search found no difference that can be learned between the shot and the source domain"
)


@dataclass(frozen=True)
class Adaptation:
    domain: DomainModel
    start: Classifier
    candidate: Classifier  # the learners' result, even if the guard objects
    validation: ValidationResult
    is_guarded: bool
    selections: tuple[Selection, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def is_refused(self) -> bool:
        return self.is_guarded and self.validation.objection is not None

    @property
    def classifier(self) -> Classifier:
        return self.start if self.is_refused else self.candidate

    @property
    def sampler(self) -> Sampler | None:
        """The generators of the content source, on PyTorch."""
        sampler = self.domain.content.sampler
        return Sampler(sampler.source, sampler.target, sampler.pruning) if sampler else None


def run_method(method: Method, context: AdaptationContext) -> Adaptation:
    """Run every stage of `method`. What can be known to fail is checked before the first."""
    shots = context.inputs.shots
    if shots is not None and context.sampler and context.sampler.pruning.mode != PruneMode.NONE:
        prune(shots[:1], context.sampler.pruning.percentile)  # on a GPU, this compiles the kernel
    for learner in method.learners:
        learner.check_classifier(context.networks.classifier)
    adaptation = run_learners(method, fit_domain_model(method, context), context)
    if not is_finite(adaptation.classifier):
        raise SistaError(DIVERGENCE_MESSAGE)
    return adaptation


def fit_domain_model(method: Method, context: AdaptationContext) -> DomainModel:
    """Run the content stage and the style stages of `method`."""
    domain = DomainModel(method.content.create_content(method.held_out_count, context))
    for stage in method.style_stages:
        domain = stage.fit_style(domain, context)
    return domain


def run_learners(method: Method, domain: DomainModel, context: AdaptationContext) -> Adaptation:
    """Run the learners of `method` in order. Each starts from the last result that the guard accepted."""
    source = context.networks.classifier
    start = context.adapted_classifier or source
    style = domain.style if method.learns_style else None
    progress = context.progress
    inputs = context.inputs
    learner_context = LearnerContext(source, domain.content, style, method.sample_count, inputs, progress)
    create_style = partial(MixedStyle, None if inputs.shots is None else domain.style, apply_random=method.random_style)
    random_fraction = method.learners[0].random_style_fraction
    is_synthesized = method.content.kind is ContentKind.SYNTHESIZED
    with progress.report_stage(Stage.VALIDATE):
        guard_style = create_style(GUARD_RANDOM_STYLE_RATIO * random_fraction)
        guard = Guard(source, domain.content.held_out, guard_style, inputs, is_synthesized=is_synthesized)
    gate_style = create_style(random_fraction)
    finisher = Finisher(domain.content, gate_style, guard, method.gate_image_count, method.gate_steps)
    trained = start.with_gate(None) if context.is_continuation else source
    state = PipelineState(
        has_identity_style=method.is_guarded and style is not None and style.is_identity,
        has_target_set=inputs.target is not None,
        has_synthesized_content=is_synthesized,
        has_trained_classifier=False,
        has_adapted_bundle=start is not source,
    )
    adaptation = None
    for learner in method.learners:
        current = adaptation.classifier if adaptation else start
        is_skipped = not learner.is_applicable(replace(state, has_trained_classifier=trained is not source))
        if is_skipped and adaptation:  # the first learner is validated anyway, for the report's estimates
            continue
        output = LearnerOutput(trained) if is_skipped else learner.adapt_classifier(trained, learner_context)
        if output.classifier is None:
            assert adaptation is not None
            adaptation = replace(adaptation, notes=(*adaptation.notes, *output.notes))
            continue
        with progress.report_stage(Stage.VALIDATE):
            candidate = current if output.classifier is trained else finisher.finish_classifier(output.classifier)
            validation = guard.validate_classifier(candidate, current, prefers_shots=learner.is_validated_on_shots)
        if is_skipped:
            validation = replace(validation, objection=IDENTITY_STYLE_REASON)
        result = Adaptation(domain, start, candidate, validation, method.is_guarded, output.selections, output.notes)
        if not result.is_refused:
            trained = output.classifier
        adaptation = _merge_results(adaptation, result, learner.name) if adaptation else result
    assert adaptation is not None
    return adaptation


def _merge_results(earlier: Adaptation, later: Adaptation, learner_name: str) -> Adaptation:
    """Combine `earlier` with the `later` result of `learner_name`. If that is refused, an accepted one stands."""
    first = earlier.validation
    validation = later.validation
    if later.is_refused and earlier.classifier is not earlier.start:
        note = f"The guard undid {learner_name}: {validation.objection}."
        return replace(earlier, selections=later.selections, notes=(*earlier.notes, note))
    has_identity_style = first.objection == IDENTITY_STYLE_REASON
    if later.is_refused:
        return earlier if has_identity_style and validation.evidence is Evidence.SHOT else replace(later, notes=())
    notes = (*earlier.notes, *later.notes)
    if earlier.is_refused and (has_identity_style or earlier.candidate is not earlier.start):
        notes = (f"{learner_name} started from the initial classifier: {first.objection}.", *later.notes)
    if not (first.objection or validation.objection):  # otherwise only the later estimates explain the decision
        if validation.evidence is first.evidence:
            validation = replace(validation, estimate_before=first.estimate_before)
        elif later.candidate.adapter or not earlier.candidate.adapter:  # the first stage makes the larger change
            validation = replace(
                first, source_agreement=validation.source_agreement, labels_after=validation.labels_after
            )
    return replace(later, validation=replace(validation, labels_before=first.labels_before), notes=notes)
