"""The peak memory of an adaptation, estimated before it starts."""

from sista_edge.errors import SistaError
from sista_edge.progress import Stage
from sista_edge.runtime.adapt.content.classifier_inversion import MIN_BATCH_SIZE, Synthesis
from sista_edge.runtime.adapt.content.generator import count_replay_images
from sista_edge.runtime.adapt.learners.distillation import Distillation
from sista_edge.runtime.adapt.learners.restoration import VIEW_SIZE, Restoration
from sista_edge.runtime.adapt.methods import Method
from sista_edge.runtime.adapt.stage import AdaptationContext
from sista_edge.runtime.adapt.style.filters import FilterFitting
from sista_edge.runtime.adapt.style.finetuning import Finetuning
from sista_edge.runtime.adapt.style.objective import COVARIANCE_IMAGE_COUNT
from sista_edge.runtime.models.classifier import MIN_BATCH_NORM_BATCH_SIZE
from sista_edge.runtime.models.sampler import get_sample_size
from sista_edge.runtime.system.device_memory import count_weight_bytes, get_available_bytes

# Measured on a CPU: see benchmarks/paper_scale.py.
FINETUNING_ACTIVATION_COPIES = 6.5  # of the generator's activations, at the peak of a step
INVERSION_ACTIVATION_COPIES = 4.5
CPU_GENERATOR_COPIES = 3  # of its weights, with their Winograd transforms
ENCODER_ACTIVATION_BYTES = 150e6
LEARNER_WEIGHT_COPIES = 5  # the student, its gradients, Adam's two moments and the initial classifier
LEARNER_ACTIVATION_COPIES = 2  # of what one image saves for the backward pass
SYNTHESIS_COPIES = 12  # of the synthesized bytes, which are rendered and converted in float32
RESTORATION_COPIES = 32  # of the twins' bytes: about eight float32 images or spectra of each
OVERHEAD_BYTES = 200e6


def check_memory(method: Method, context: AdaptationContext, encoder_bytes: int) -> None:
    """Raise `SistaError` if a stage of `method` cannot fit in the available memory."""
    device = context.networks.classifier.mean.device
    peaks = estimate_peak_bytes(method, context, encoder_bytes)
    stage = max(peaks, key=peaks.__getitem__)
    available_bytes = get_available_bytes(device)
    if peaks[stage] <= available_bytes:
        return
    hint = "a smaller classifier"
    if method.uses_generator:
        hint = "fewer `samples`" if stage in (Stage.SAMPLE, Stage.ADAPT_CLASSIFIER) else "a smaller generator"
    raise SistaError(
        f"{stage.value} would need {peaks[stage] / 1e9:.1f} GB of memory, and {available_bytes / 1e9:.1f} GB "
        f"is free on {device}. Close other programs, or use {hint} or another machine."
    )


def estimate_peak_bytes(method: Method, context: AdaptationContext, encoder_bytes: int) -> dict[Stage, float]:
    """Return each stage's peak with its smallest batch, beyond the networks that `context` has loaded."""
    classifier = context.networks.classifier
    generator = context.networks.generator
    inputs = context.inputs
    shot_count = 0 if inputs.shots is None else len(inputs.shots)
    image_bytes = 3 * classifier.spec.preprocessing.size**2
    peaks = {}
    retained_bytes = OVERHEAD_BYTES

    if generator and method.uses_generator:
        gan = generator.spec
        weight_bytes = count_weight_bytes(generator)
        weight_copies = CPU_GENERATOR_COPIES if generator.w_mean.is_cpu else 1
        # Two float32 outputs per resolution, for one image.
        activation_bytes = sum(2 * 4 * width * (4 << level) ** 2 for level, width in enumerate(gan.widths))
        retained_bytes += shot_count * 12 * gan.size**2 + (weight_copies - 1) * weight_bytes
        if shot_count and (fitting := method.find_stage(FilterFitting)):
            batch_size = min(gan.batch_size, 2 * shot_count * fitting.restarts)
            inversion_bytes = INVERSION_ACTIVATION_COPIES * batch_size * activation_bytes
            peaks[Stage.INVERT_SHOTS] = retained_bytes + max(inversion_bytes, encoder_bytes + ENCODER_ACTIVATION_BYTES)
        if finetuning := method.find_stage(Finetuning):
            batch_size = min(gan.batch_size, 1 + finetuning.anchor_count)
            retained_bytes += weight_copies * weight_bytes
            # The discriminator is as large as the generator, and so are the gradients and Adam's two moments.
            step_bytes = 4 * weight_bytes + FINETUNING_ACTIVATION_COPIES * batch_size * activation_bytes
            peaks[Stage.FINETUNE_GENERATOR] = retained_bytes + step_bytes
        sample_bytes = method.stored_sample_count * 3 * get_sample_size(gan, classifier.spec) ** 2
        replay_count = count_replay_images(method.sample_count, classifier.spec)
        sampling_bytes = 2 * gan.batch_size * activation_bytes
    else:
        retained_bytes += (4 * shot_count + 2 * method.held_out_count) * image_bytes  # float32 shots, and twins
        peaks[Stage.SEARCH_STYLE] = retained_bytes + 2 * COVARIANCE_IMAGE_COUNT * image_bytes
        if synthesis := method.find_stage(Synthesis):
            saved_bytes = classifier.with_input_size(synthesis.size).measure_activation_bytes()
            content_bytes = (synthesis.image_count + synthesis.prior_count) * 3 * synthesis.size**2
            step_bytes = LEARNER_ACTIVATION_COPIES * MIN_BATCH_SIZE * saved_bytes
            peaks[Stage.SYNTHESIZE_CONTENT] = retained_bytes + SYNTHESIS_COPIES * content_bytes + step_bytes
            retained_bytes += content_bytes
        distillation = method.find_stage(Distillation)
        if restoration := distillation.restoration if distillation else method.find_stage(Restoration):
            twin_bytes = restoration.twin_count * min(image_bytes, 3 * VIEW_SIZE**2)
            peaks[Stage.TRAIN_ADAPTER] = retained_bytes + RESTORATION_COPIES * twin_bytes
        sample_bytes = method.stored_sample_count * image_bytes
        replay_count = len(inputs.source_images or ())
        sampling_bytes = 0

    if method.uses_source_labels and inputs.labeled_source is None:
        sample_bytes = max(sample_bytes, 2 * replay_count * image_bytes)  # twice, while the confident are copied
    retained_bytes += sample_bytes
    peaks[Stage.SAMPLE] = retained_bytes + sampling_bytes

    window_size = method.learners[-1].count_window_images(len(inputs.target or ()))
    row_count = max(window_size, method.sample_count if method.uses_sampler else 0)
    feature_bytes = 3 * 4 * row_count * (classifier.feature_count + len(classifier.spec.classes))
    uses_batch_statistics = any(learner.uses_batch_statistics for learner in method.learners)
    min_batch_size = MIN_BATCH_NORM_BATCH_SIZE if uses_batch_statistics and classifier.get_norm_layers() else 1
    learner_bytes = LEARNER_WEIGHT_COPIES * count_weight_bytes(classifier)
    learner_bytes += LEARNER_ACTIVATION_COPIES * min_batch_size * classifier.measure_activation_bytes()
    return peaks | {Stage.ADAPT_CLASSIFIER: retained_bytes + feature_bytes + learner_bytes}
