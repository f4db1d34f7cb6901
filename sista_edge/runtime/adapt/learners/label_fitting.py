"""Training a classifier's layers on fixed class probabilities. The learners that call this differ in those."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sista_edge.progress import Progress, Stage
from sista_edge.runtime.adapt.learners.batch_norm import average_statistics
from sista_edge.runtime.data.image_ops import crop_randomly
from sista_edge.runtime.data.image_store import ImageSet
from sista_edge.runtime.data.tensors import from_signed, resize_images, to_signed
from sista_edge.runtime.models.classifier import MIN_BATCH_NORM_BATCH_SIZE, Classifier
from sista_edge.runtime.models.profile import profile_classifier
from sista_edge.runtime.optim.steps import run_accumulated_step, set_learning_rate

BATCH_SIZE = 12
LEARNING_RATE = 5e-3  # relative to the root mean square of each layer's weights
FULL_RATE_LAYER_COUNT = 40
TRAINED_DEPTH = 0.78  # by cost. Of the later layers, only the batch norms train
TEMPERATURE = 2.0
STATISTICS_BATCH_COUNT = 6

type Augmentation = Callable[[Tensor], Tensor]


def fit_labels(
    classifier: Classifier,
    images: ImageSet,
    logits: Tensor,
    *,
    restyle: Augmentation = lambda images: images,
    augment: Augmentation = lambda images: images,
    crop_size: int,
    steps: int,
    progress: Progress,
    stage: Stage,
) -> None:
    """Train `classifier` in place, so that it gives `logits` to views of `images`.

    `restyle` moves `images` to the target domain, and `augment` varies them for training alone. Both take and return
    images from -1 to 1. The network trains on crops of `crop_size`. Its running statistics are then measured on whole
    images.
    """
    input_size = classifier.spec.preprocessing.size
    view_size = round(crop_size * input_size / (classifier.spec.network_size or input_size))
    student = classifier.with_input_size(view_size, crop_size if classifier.spec.network_size else None)
    module_names = (
        profile_classifier(classifier.with_input_size(crop_size)).find_cut_point(TRAINED_DEPTH).upstream_names
    )
    modules = [*map(student.network.get_submodule, module_names), *student.get_norm_layers()]
    expected = (logits / TEMPERATURE).softmax(1)
    # A class that is rare in `images` is drawn more often, so that it is not forgotten.
    labels = logits.argmax(1)
    sampling_weights = labels.bincount()[labels].float().rsqrt()
    sample_indices = partial(torch.multinomial, sampling_weights, BATCH_SIZE, replacement=True)
    # Batch statistics are of one chunk, so chunks cannot be too small.
    chunk_size = student.choose_batch_size(BATCH_SIZE, MIN_BATCH_NORM_BATCH_SIZE if student.get_norm_layers() else 1)

    def compute_loss(views: Tensor, probabilities: Tensor) -> Tensor:
        _, actual = student.compute_features_and_logits(from_signed(views))
        return F.kl_div((actual / TEMPERATURE).log_softmax(1), probabilities, reduction="sum") / BATCH_SIZE

    classifier.network.to(memory_format=torch.channels_last)  # or each step converts every kernel three times
    groups = unfreeze_layers(modules, LEARNING_RATE, FULL_RATE_LAYER_COUNT)
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    for layer in classifier.get_norm_layers():
        layer.train()
    for step in progress.track_range(stage, steps):
        indices = sample_indices()
        views = augment(restyle(_sample_views(to_signed(images[indices]), view_size)))
        losses = map(compute_loss, views.split(chunk_size), expected[indices].split(chunk_size))
        set_learning_rate(optimizer, 1.0, step, steps)
        progress.report_loss(stage, run_accumulated_step(optimizer, losses))
    optimizer.zero_grad()
    classifier.requires_grad_(False).eval()
    if classifier.get_norm_layers():  # the statistics of shrunken crops are not those of whole images
        batches = (restyle(to_signed(images[sample_indices()])) for _ in range(min(steps, STATISTICS_BATCH_COUNT)))
        average_statistics(classifier, map(from_signed, batches))
    classifier.network.to(memory_format=torch.contiguous_format)


def unfreeze_layers(modules: Iterable[nn.Module], learning_rate: float, full_rate_count: int) -> list[dict[str, Any]]:
    """Return a parameter group for each of `modules` that has frozen weights, with a rate relative to their size.

    The layers' changes add up, so more than `full_rate_count` layers take smaller steps.
    """
    layers = []
    for module in modules:
        parameters = [weight for weight in module.parameters(recurse=False) if not weight.requires_grad]
        if parameters:
            layers.append([weight.requires_grad_() for weight in parameters])
    learning_rate *= min(1, full_rate_count / len(layers))
    return [
        {"params": layer, "scale": learning_rate * float(layer[0].detach().square().mean().sqrt())} for layer in layers
    ]


def _sample_views(images: Tensor, size: int) -> Tensor:
    """Shrink `images` by a random factor, and crop them to `size`. None is mirrored, which can change a label."""
    shrunk_size = int(torch.randint(size, images.shape[-1] + 1, ()))
    return crop_randomly(resize_images(images, shrunk_size), size)
