"""Source-like images synthesized from the classifier, after DeepInversion (Yin et al., 2020)."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sista_edge import __version__
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.adapt.content import ContentKind, ContentStage, ImageContent
from sista_edge.runtime.adapt.content.dead_leaves import generate_dead_leaves
from sista_edge.runtime.adapt.stage import AdaptationContext, Overrides
from sista_edge.runtime.bundle.weights import serialize_network
from sista_edge.runtime.data.tensors import clip_softly, to_pixels
from sista_edge.runtime.models.classifier import Classifier, compute_channel_distances, observe_norm_layers
from sista_edge.runtime.optim.steps import run_step
from sista_edge.runtime.system.atomic_io import write_durably
from sista_edge.runtime.system.cache import compute_cache_key, get_cache_directory
from sista_edge.runtime.system.hashing import compute_sha256
from sista_edge.runtime.system.torch_config import use_seed

BATCH_SIZE = 8
MIN_BATCH_SIZE = 2
# Each level's downscale factor, relative learning rate and channel count. Fine detail is luma only.
PYRAMID = ((1, 0.5, 1), (2, 1.0, 1), (4, 1.0, 1), (16, 1.0, 3))
# Columns are luma and two chroma axes. Steps in this basis keep the colors correlated, as in photographs.
COLOR_BASIS = ((0.58, 0.3, 0.12), (0.58, 0.0, -0.24), (0.58, -0.3, 0.12))
LABEL_WEIGHT = 0.3
FIRST_LAYER_WEIGHT = 0.2
RANGE_WEIGHT = 2.5


@dataclass(frozen=True)
class Synthesis(ContentStage):
    """`image_count` dead leaves images of `size`×`size` pixels, each optimized for `steps` steps.

    `prior_count` more are left unoptimized: matching batch statistics reduces the images' variety.
    """

    kind = ContentKind.SYNTHESIZED
    record_key = "synthesis"

    image_count: int
    prior_count: int
    steps: int
    size: int
    learning_rate: float = 0.04
    is_cached: bool = True  # False for a shortened run, so that the cache holds one entry per classifier

    def with_overrides(self, overrides: Overrides) -> Self:
        image_count, prior_count = map(overrides.limit_images, (self.image_count, self.prior_count))
        steps = overrides.limit_steps(self.steps)
        shortened = replace(self, image_count=image_count, prior_count=prior_count, steps=steps)
        return replace(shortened, is_cached=self.is_cached and shortened == self)

    def count_work(self, sample_count: int) -> dict[Stage, int]:
        return {Stage.SYNTHESIZE_CONTENT: self.image_count * self.steps}

    def create_content(self, held_out_count: int, context: AdaptationContext) -> ImageContent:
        images = load_synthesized_images(context.networks.classifier, self, context.progress)
        held_out = images[: min(held_out_count, self.image_count)]
        return ImageContent(images, held_out, replay_count=self.image_count)


def load_synthesized_images(classifier: Classifier, settings: Synthesis, progress: Progress) -> Tensor:
    """Return the cached result of `synthesize_images`, or compute and store it.

    Synthesis has its own seed, so the rest of a run gives the same result on a cache hit and on a miss.
    """
    device = classifier.mean.device
    preprocessing = classifier.spec.preprocessing
    key = compute_cache_key(
        __version__,
        compute_sha256(serialize_network(classifier)),
        (classifier.spec.architecture, preprocessing.mean, preprocessing.std),
        (settings.image_count, settings.prior_count, settings.steps, settings.size, settings.learning_rate),
        (device.type, classifier.precision),
    )
    path = get_cache_directory() / "content" / f"{key}.safetensors"
    with suppress(OSError, safetensors.SafetensorError, KeyError):  # a missing or damaged entry is recomputed
        return safetensors.torch.load(path.read_bytes())["images"].to(device)
    with use_seed(0, device):
        images = synthesize_images(classifier, settings, progress).contiguous()
    if settings.is_cached:
        with suppress(OSError):  # a read-only cache only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(path, safetensors.torch.save({"images": images.cpu()}))
    return images


def synthesize_images(classifier: Classifier, settings: Synthesis, progress: Progress) -> Tensor:
    """Return N×3×size×size bytes. The optimized ones come first, and match a label and any batch norms."""
    classifier = classifier.with_input_size(settings.size)
    device = classifier.mean.device
    class_count = len(classifier.spec.classes)
    labels = torch.randperm(max(settings.image_count, class_count), device=device)[: settings.image_count] % class_count
    dead_leaves = generate_dead_leaves(settings.image_count + settings.prior_count, settings.size, device)
    initial_images, prior_images = dead_leaves.split([settings.image_count, settings.prior_count])
    batch_size = classifier.choose_batch_size(BATCH_SIZE, MIN_BATCH_SIZE)
    total_steps = settings.steps * math.ceil(settings.image_count / batch_size)
    sizes = [(channel_count, math.ceil(settings.size / factor)) for factor, _, channel_count in PYRAMID]
    color_basis = dead_leaves.new_tensor(COLOR_BASIS)
    batches: list[Tensor] = []
    for images, batch_labels in zip(initial_images.split(batch_size), labels.split(batch_size), strict=True):
        levels = [images.new_zeros(len(images), channels, size, size, requires_grad=True) for channels, size in sizes]
        optimizer = torch.optim.Adam([{"params": [level]} for level in levels], betas=(0.5, 0.9))
        for step in range(settings.steps):
            progress.report_units(Stage.SYNTHESIZE_CONTENT, len(batches) * settings.steps + step, total_steps)
            decay = min(1, 2 * (1 - step / settings.steps))
            for group, (_, scale, _) in zip(optimizer.param_groups, PYRAMID, strict=True):
                group["lr"] = settings.learning_rate * scale * decay
            loss = _compute_loss(classifier, _add_pyramid(images, levels, color_basis), batch_labels)
            progress.report_loss(Stage.SYNTHESIZE_CONTENT, run_step(optimizer, loss))
        batches.append(to_pixels(_add_pyramid(images, levels, color_basis).detach()))
    progress.report_units(Stage.SYNTHESIZE_CONTENT, total_steps, total_steps)
    return torch.cat([*batches, to_pixels(prior_images)])


def _add_pyramid(images: Tensor, levels: list[Tensor], color_basis: Tensor) -> Tensor:
    """Add trainable offsets at several resolutions, which move large shapes in few steps."""
    for level in levels:
        offsets = torch.einsum("ij,njhw->nihw", color_basis[:, : level.shape[1]], level)
        images = images + F.interpolate(offsets, images.shape[2:], mode="bilinear")
    return images


def _compute_loss(classifier: Classifier, images: Tensor, labels: Tensor) -> Tensor:
    layer_losses: list[Tensor] = []

    def record_layer_loss(layer: nn.Module, mean: Tensor, variance: Tensor) -> None:
        layer_losses.append((compute_channel_distances(layer, mean, variance).mean() + 1e-8).sqrt())

    # A random translation prevents solutions that depend on the phase of a strided layer.
    max_shift = images.shape[-1] // 16
    shifted = clip_softly(images).roll(torch.randint(-max_shift, max_shift + 1, (2,)).tolist(), (2, 3))
    with observe_norm_layers(classifier, record_layer_loss):
        _, logits = classifier.compute_features_and_logits(127.5 * (shifted + 1))
    loss = LABEL_WEIGHT * F.cross_entropy(logits, labels) / math.log(logits.shape[1])
    loss = loss + RANGE_WEIGHT * (images - images.clamp(-1, 1)).square().mean()
    if not layer_losses:
        return loss
    return loss + torch.stack(layer_losses).mean() + FIRST_LAYER_WEIGHT * layer_losses[0]
