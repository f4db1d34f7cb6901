"""A style model of small per-pixel networks, each fitted to map the generator's inversion of a shot to that shot."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sista_edge.progress import Progress, Stage
from sista_edge.runtime.adapt.content.generator import GeneratorContent
from sista_edge.runtime.adapt.stage import AdaptationContext, Overrides
from sista_edge.runtime.adapt.style import DomainModel, StyleStage, inversion
from sista_edge.runtime.adapt.style.inversion import FEATURE_COUNT
from sista_edge.runtime.data.image_ops import blur_with_constant_sigma
from sista_edge.runtime.data.tensors import clip_softly, resize_images, to_pixels, to_signed
from sista_edge.runtime.optim.steps import run_accumulated_step, set_learning_rate

HIDDEN_SIZE = 24
COARSE_NOISES = ((1.0, 3.5), (3.0, 10.0))  # the sigma of a blur of white noise, and a gain for its variance
INPUT_COUNT = FEATURE_COUNT + len(COARSE_NOISES) + 3  # the last three are white noise
CHROMA_GAIN = 0.3  # an inversion's colors are unreliable
STEPS = 100
LEARNING_RATE = 0.03
WEIGHT_PENALTY = 0.03  # keeps a filter near the plain color transfer
CORRECTION_PENALTY = 2.0
CORRECTION_SIGMA = 0.7
FIRST_CORRECTION_STEP = 20  # an earlier correction could compensate for a filter with the wrong sign
PROJECTION_COUNT = 24
BATCH_PIXEL_COUNT = 2**19
NORMALIZATION_IMAGE_COUNT = 64
BATCH_SIZE = 32
MAX_SHOTS_WITH_ALL_RESTARTS = 5


class StyleFilters(nn.Module):
    """One filter per shot: a color transfer, plus a two-layer network from feature maps and noise to RGB."""

    def __init__(self, shots: Tensor, source_images: Tensor) -> None:
        """Both arguments are N×3×H×W from -1 to 1. `source_images` set the scale of the feature maps."""
        super().__init__()
        features = inversion.compute_feature_maps(source_images)
        self.size = shots.shape[-1]
        self.feature_mean = features.mean((0, 2, 3))[:, None]
        self.feature_gains = 1 / features.std((0, 2, 3)).clamp(min=0.03)[:, None]
        self.feature_gains[1:3] *= CHROMA_GAIN
        self.mean_color = shots.mean((2, 3), keepdim=True)
        self.contrast = _measure_contrast(shots)
        self.saturation = (2 * _measure_saturation(shots) / _measure_saturation(source_images).mean()).clamp(max=1)
        self.hidden_weight = nn.Parameter(shots.new_empty(len(shots), HIDDEN_SIZE, INPUT_COUNT).normal_(std=0.15))
        self.hidden_bias = nn.Parameter(shots.new_empty(len(shots), HIDDEN_SIZE, 1).normal_(std=0.5))
        self.output_weight = nn.Parameter(shots.new_zeros(len(shots), 3, HIDDEN_SIZE))
        self.skip_weight = nn.Parameter(shots.new_zeros(len(shots), 3, INPUT_COUNT))
        self.bias = nn.Parameter(shots.new_zeros(len(shots), 3, 1))

    def __len__(self) -> int:
        return len(self.bias)

    def forward(self, images: Tensor, indices: Tensor, variation: float = 0.0) -> Tensor:
        """Pass image n through filter `indices[n]`. `variation` perturbs each feature map's gain and mean."""
        return self.apply_with_noise(images, [_sample_noise(images)], indices, variation)[0]

    def apply_with_noise(
        self, images: Tensor, noises: list[Tensor], indices: Tensor, variation: float = 0.0
    ) -> list[Tensor]:
        """Return the result of `forward` for each of `noises`."""
        features = (inversion.compute_feature_maps(images).flatten(2) - self.feature_mean) * self.feature_gains
        if variation:
            gain, offset = variation * features.new_empty(2, len(features), FEATURE_COUNT, 1).normal_()
            features = torch.addcmul(offset, features, 1 + gain)
        desaturated = torch.lerp(images.mean(1, keepdim=True), images, self.saturation[indices])
        normalized = (desaturated - desaturated.mean((2, 3), keepdim=True)) / _measure_contrast(desaturated)
        results = []
        for noise in noises:
            x = torch.cat([features, noise.flatten(2)], 1)
            hidden = F.silu(torch.baddbmm(self.hidden_bias[indices], self.hidden_weight[indices], x))
            skip = torch.baddbmm(self.bias[indices], self.skip_weight[indices], x)
            residual = skip.baddbmm(self.output_weight[indices], hidden).view(normalized.shape)
            results.append(clip_softly(self.mean_color[indices] + self.contrast[indices] * (normalized + residual)))
        return results

    def compute_weight_norms(self, indices: Tensor) -> Tensor:
        skip_norms = self.skip_weight[indices, :, :FEATURE_COUNT].square().sum((1, 2))
        return skip_norms + self.output_weight[indices].square().sum((1, 2))


def _measure_contrast(images: Tensor) -> Tensor:
    return (images.var((2, 3), keepdim=True).mean(1, keepdim=True) + 1e-8).sqrt() + 0.01


def _measure_saturation(images: Tensor) -> Tensor:
    return _measure_contrast(images - images.mean(1, keepdim=True)) / _measure_contrast(images)


def _sample_noise(images: Tensor) -> Tensor:
    noise = images.new_empty(len(images), INPUT_COUNT - FEATURE_COUNT, *images.shape[2:]).normal_()
    for channel, (sigma, gain) in enumerate(COARSE_NOISES):
        noise[:, channel] = gain * blur_with_constant_sigma(noise[:, channel], sigma)
    return noise


def fit_filters(filters: StyleFilters, images: Tensor, indices: Tensor, shots: Tensor, progress: Progress) -> None:
    """Train and freeze `filters`, so that filter `indices[n]` maps `images[n]` to `shots[indices[n]]`."""
    # A generator cannot reproduce a shot's content exactly. Without a learned luma correction, a filter
    # would fade what the inversion got wrong, and replace it with noise.
    corrections = torch.zeros_like(images[:, :1])
    optimizer = torch.optim.AdamW(filters.parameters(), weight_decay=0.1, fused=True)
    optimizer.add_param_group({"params": [corrections], "weight_decay": 0})

    def compute_losses(patch_size: int) -> Iterator[Tensor]:
        for batch in torch.arange(len(images)).split(max(1, BATCH_PIXEL_COUNT // filters.size**2)):
            corrected = images[batch] + blur_with_constant_sigma(corrections[batch], CORRECTION_SIGMA)
            errors = _compute_errors(filters, corrected, shots[indices[batch]], indices[batch], patch_size)
            losses = errors + CORRECTION_PENALTY * corrections[batch].square().mean((1, 2, 3))
            yield (losses + WEIGHT_PENALTY * filters.compute_weight_norms(indices[batch])).sum()

    for step in progress.track_range(Stage.FIT_FILTERS, STEPS):
        corrections.requires_grad_(step >= FIRST_CORRECTION_STEP)
        set_learning_rate(optimizer, LEARNING_RATE, step, STEPS)
        loss = run_accumulated_step(optimizer, compute_losses(patch_size=1 + 2 * (step % 3)))
        progress.report_loss(Stage.FIT_FILTERS, loss)
    filters.requires_grad_(False)


def _compute_errors(filters: StyleFilters, images: Tensor, shots: Tensor, indices: Tensor, patch_size: int) -> Tensor:
    """Return the blurred L1 error plus a position-independent texture distance, for each image."""
    noise = _sample_noise(shots)
    # Antithetic white noise cancels in the mean, so that the pixel loss does not penalize a noisy style.
    antithetic_noise = torch.cat([noise[:, : len(COARSE_NOISES)], -noise[:, len(COARSE_NOISES) :]], 1)
    styled, antithetic = filters.apply_with_noise(images, [noise, antithetic_noise], indices)
    errors = blur_with_constant_sigma((styled + antithetic) / 2 - shots, 0.8).abs().mean((1, 2, 3))
    return (errors + _compute_patch_distance(styled, shots, patch_size)) / filters.contrast[indices].flatten()


def _compute_patch_distance(images: Tensor, shots: Tensor, patch_size: int) -> Tensor:
    """Return the sliced Wasserstein distance between the patches of each image and of its shot."""
    directions = F.normalize(images.new_empty(PROJECTION_COUNT, 3 * patch_size**2).normal_())
    kernels = directions.view(-1, 3, patch_size, patch_size)
    stride = max(2, images.shape[-1] // 32)
    actual, expected = (F.conv2d(x, kernels, stride=stride).flatten(2).sort().values for x in (images, shots))
    return (actual - expected).abs().mean((1, 2))


@dataclass(frozen=True)
class FilterStyle:
    shots: Tensor  # at the generator's size, from -1 to 1
    inversions: inversion.InversionResult
    filters: StyleFilters  # at the size of the held-out samples
    is_identity: bool = False  # a filter always transfers the shot's colors
    operator_names: tuple[str, ...] = ()

    @cached_property
    def log_zoom(self) -> float:
        return float(self.inversions.poses[self.inversions.find_best_indices(), :2].mean())

    def apply_style(self, images: Tensor, variation: float = 0.0) -> Tensor:
        """Pass each image through the filter of a random shot."""
        shot_indices = torch.randint(len(self.filters), (len(images),), device=images.device)
        return self.filters(images, shot_indices, variation)

    def apply_to_pixels(self, pixels: Tensor) -> Tensor:
        """Pass the images through the shots' filters in round-robin order."""
        shot_indices = torch.arange(len(pixels), device=pixels.device) % len(self.filters)
        batches = zip(pixels.split(BATCH_SIZE), shot_indices.split(BATCH_SIZE), strict=True)
        return torch.cat([to_pixels(self.filters(to_signed(batch), indices)) for batch, indices in batches])


@dataclass(frozen=True)
class FilterFitting(StyleStage):
    """Inverts the shots and fits a `FilterStyle`. It needs a `GeneratorContent`."""

    record_key = "inversion"
    stored_names: ClassVar = {"restarts": "starts"}

    restarts: int  # of the inversion, per shot and feature mask
    steps: int = 30

    def with_overrides(self, overrides: Overrides) -> Self:
        return replace(self, steps=overrides.limit_steps(self.steps))

    def count_work(self, sample_count: int) -> dict[Stage, int]:
        return {Stage.INVERT_SHOTS: self.steps}

    def fit_style(self, domain: DomainModel, context: AdaptationContext) -> DomainModel:
        shots = context.inputs.shots
        if shots is None:
            return domain
        content = domain.content
        assert isinstance(content, GeneratorContent)
        generator = content.sampler.source
        with torch.no_grad():
            encoder = context.networks.load_encoder()
            encoded = encoder(shots, generator.w_mean) if encoder else None
        del encoder
        restarts = math.ceil(self.restarts * min(1, MAX_SHOTS_WITH_ALL_RESTARTS / len(shots)))
        inversions = inversion.invert_shots(shots, content, encoded, restarts, self.steps, context.progress)
        with torch.no_grad():
            batches = inversions.codes.split(generator.spec.batch_size)
            images = torch.cat([resize_images(generator(codes).clamp(-1, 1), content.size) for codes in batches])
        aligned_images = inversion.apply_affine_transform(images, inversions.poses)
        resized_shots = resize_images(shots, content.size)
        filters = StyleFilters(resized_shots, to_signed(content.held_out[:NORMALIZATION_IMAGE_COUNT]))
        fit_filters(filters, aligned_images, inversions.shot_indices, resized_shots, context.progress)
        return DomainModel(content, FilterStyle(shots, inversions, filters))
