"""Algorithm 1 of SiSTA: style-mixed fine-tuning of the generator on the discriminator's features."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.errors import SistaError
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.adapt.content.generator import GeneratorContent
from sista_edge.runtime.adapt.stage import DIVERGENCE_MESSAGE, AdaptationContext
from sista_edge.runtime.adapt.style import DomainModel, StyleStage
from sista_edge.runtime.adapt.style.filters import FilterStyle
from sista_edge.runtime.adapt.style.inversion import apply_affine_transform
from sista_edge.runtime.bundle.specs import GanSpec
from sista_edge.runtime.data.tensors import clip_softly, resize_images
from sista_edge.runtime.models.discriminator import Discriminator
from sista_edge.runtime.models.generator import Generator, mix_styles
from sista_edge.runtime.models.layers import to_channels_last
from sista_edge.runtime.optim.steps import is_finite, run_accumulated_step, set_learning_rate
from sista_edge.runtime.system.torch_config import DTYPES


@dataclass(frozen=True)
class Finetuning(StyleStage):
    """Follows `FilterFitting`. A depth is a fraction of a network's layers, so that it suits any size."""

    options = ("prune", "steps")
    record_key = "finetuning"
    stored_names: ClassVar = {"learning_rate": "rate", "anchor_count": "anchors"}

    steps: int
    learning_rate: float
    feature_depths: tuple[float, ...]  # of the discriminator blocks whose outputs are compared
    annealed: bool = False
    momentum: float = 0.0
    mixing_depth: float = 8 / 18  # from which the styles are random
    frozen_depth: float = 0.0
    anchor_count: int = 0  # random samples per step that must match their filtered source twins

    def count_work(self, sample_count: int) -> dict[Stage, int]:
        return {Stage.FINETUNE_GENERATOR: self.steps}

    def get_feature_blocks(self, spec: GanSpec) -> list[int]:
        return sorted({round(depth * (len(spec.widths) - 1)) for depth in self.feature_depths})

    def fit_style(self, domain: DomainModel, context: AdaptationContext) -> DomainModel:
        assert isinstance(domain.content, GeneratorContent) and isinstance(domain.style, FilterStyle)
        sampler = domain.content.sampler
        discriminator = context.networks.load_discriminator()
        target = finetune_generator(sampler.source, discriminator, domain.style, self, context.progress)
        if not is_finite(target):
            raise SistaError(DIVERGENCE_MESSAGE)
        return DomainModel(replace(domain.content, sampler=sampler.with_target(target)), domain.style)


def finetune_generator(
    source: Generator, discriminator: Discriminator, style: FilterStyle, settings: Finetuning, progress: Progress
) -> Generator:
    """Return a copy of `source` that reproduces each shot of `style` from its code, with any fine styles."""
    spec = source.spec
    inversions = style.inversions
    blocks = settings.get_feature_blocks(spec)
    target = copy.deepcopy(source)
    for weight in (*target.parameters(), *discriminator.parameters()):
        if weight.ndim == 4:
            weight.data = to_channels_last(weight.data)
    parameters = _unfreeze_layers(target, spec.get_style_index(settings.frozen_depth))
    optimizer = torch.optim.Adam(parameters, settings.learning_rate, betas=(settings.momentum, 0.99), fused=True)

    def compute_features(images: Tensor) -> list[Tensor]:
        outputs = discriminator.compute_features(images.to(DTYPES[source.precision]), blocks[-1])
        return [outputs[block] for block in blocks]

    @lru_cache(spec.batch_size)  # large features are kept for one shot only
    def compute_shot_features(index: int) -> list[Tensor]:
        return compute_features(style.shots[inversions.shot_indices[index], None])

    def compute_feature_loss(image: Tensor, index: int) -> Tensor:
        features = compute_features(apply_affine_transform(image, inversions.poses[index, None]))
        pairs = zip(features, compute_shot_features(index), strict=True)
        errors = [F.l1_loss(actual, shot) / (shot.std() if settings.anchor_count else 1) for actual, shot in pairs]
        return torch.stack(errors).mean()

    def compute_losses(index: int) -> Iterator[Tensor]:
        """Yield one loss per micro-batch. Image 0 is inversion `index`, and the others are anchors."""
        random_codes = source.sample_codes(1 + settings.anchor_count)
        noise = source.sample_noise(1 + settings.anchor_count)
        mixing_index = spec.get_style_index(settings.mixing_depth)
        mixed_code = mix_styles(inversions.codes[index, None], random_codes[:1], mixing_index)
        codes = torch.cat([mixed_code, random_codes[1:]])
        for start in range(0, len(codes), spec.batch_size):
            batch = slice(start, start + spec.batch_size)
            anchors = slice(max(1, start), batch.stop)
            twins = source(codes[anchors], [plane[anchors] for plane in noise]) if len(codes[anchors]) else None
            images = target(codes[batch], [plane[batch] for plane in noise])
            losses = [compute_feature_loss(images[:1], index)] if start == 0 else []
            if twins is not None:
                anchor_loss = _compute_anchor_loss(images[-len(twins) :], twins, style, index)
                losses.append(anchor_loss * len(twins) / settings.anchor_count)
            yield torch.stack(losses).sum()

    # With anchors only the best shot is used: anchored to several styles, the generator would average them.
    indices = inversions.find_best_indices()[: 1 if settings.anchor_count else None]
    for step in progress.track_range(Stage.FINETUNE_GENERATOR, settings.steps):
        if settings.annealed:
            set_learning_rate(optimizer, settings.learning_rate, step, settings.steps)
        loss = run_accumulated_step(optimizer, compute_losses(indices[step % len(indices)]))
        progress.report_loss(Stage.FINETUNE_GENERATOR, loss)
    optimizer.zero_grad()
    return target.requires_grad_(False)


def _unfreeze_layers(generator: Generator, first_layer: int) -> list[Tensor]:
    generator.constant.requires_grad_(first_layer == 0)
    generator.layers[first_layer:].requires_grad_(True)
    generator.to_rgb[first_layer // 2 :].requires_grad_(True)
    return [parameter for parameter in generator.parameters() if parameter.requires_grad]


def _compute_anchor_loss(images: Tensor, twins: Tensor, style: FilterStyle, index: int) -> Tensor:
    """Return the L1 distance of `images` from their source `twins` after the filter of inversion `index`."""
    filters = style.filters
    shot_index = style.inversions.shot_indices[index]
    expected = filters(resize_images(twins.clamp(-1, 1), filters.size), shot_index.expand(len(twins)))
    actual = resize_images(clip_softly(images), filters.size)
    return F.l1_loss(actual, expected) / filters.contrast[shot_index].squeeze()
