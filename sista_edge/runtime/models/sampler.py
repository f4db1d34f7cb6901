"""Algorithm 2 of SiSTA: sampling from the target generator G_t with percentile pruning.

In each layer from `Pruning.first_layer` on whose gate β is 1, the activations below their channel's p-th
percentile are replaced: by 0 in prune-zero, or by those of the source generator G_s in prune-rewind.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from sista_edge.kernels.prune import prune
from sista_edge.options import Backend, PruneMode
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.bundle.specs import UNPRUNED, ClassifierSpec, GanSpec, Pruning
from sista_edge.runtime.data.tensors import concatenate_batches, to_pixels
from sista_edge.runtime.models.generator import Generator, Noise
from sista_edge.runtime.models.layers import to_channels_last

type PruneOp = Callable[[Tensor, float, Tensor | None, Tensor | None], Tensor]
"""Takes the activations, the percentile, the replacement activations or None for 0, and the N gates."""

PRUNE_INPLACE: PruneOp = partial(prune, consume=True)
GATE_PROBABILITY = 0.5


class Sampler(nn.Module):
    """Generates images from G_t (`target`, by default G_s, `source`), with `prune_op` applied to the gated layers.

    `dtype` is that of the activations, and defaults to each generator's `precision`.
    """

    backend = Backend.TORCH

    def __init__(
        self,
        source: Generator,
        target: Generator | None = None,
        pruning: Pruning = UNPRUNED,
        prune_op: PruneOp = PRUNE_INPLACE,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.source = source
        self.target = target or source
        self.pruning = pruning
        self.prune_op = prune_op
        self.dtype = dtype
        self.precision = source.precision  # reported in results. It does not affect the computation

    @property
    def device(self) -> torch.device:
        return self.target.w_mean.device

    @property
    def is_finetuned(self) -> bool:
        return self.target is not self.source

    def with_target(self, target: Generator) -> "Sampler":
        """Return a sampler for the fine-tuned `target`, with the same backend and pruning."""
        return Sampler(self.source, target, self.pruning, self.prune_op, self.dtype)

    def sample_latents(self, count: int) -> Tensor:
        return torch.randn(count, self.target.spec.input_size).to(self.device)

    def sample_gates(self, count: int) -> Tensor:
        """Return the boolean gates β, `count`×layers. Columns before `pruning.first_layer` are ignored."""
        return (torch.rand(count, len(self.target.layers)) < GATE_PROBABILITY).to(self.device)

    def forward(self, latents: Tensor, gates: Tensor, noise: Noise = None) -> Tensor:
        if self.pruning.mode == PruneMode.REWIND:
            return self.generate_twins(latents, gates, noise)[1]
        return self._generate_pruned(self.target.map_latents(latents), gates, noise, replacements={})

    def generate_twins(self, latents: Tensor, gates: Tensor, noise: Noise = None) -> tuple[Tensor, Tensor]:
        """Return the images of G_s and of the pruned G_t, from the same codes and `noise`."""
        codes = self.target.map_latents(latents)
        replacements: dict[int, Tensor] = {}  # the activations of G_s by layer index

        def store_activations(layer_index: int, x: Tensor) -> Tensor:
            if self.pruning.mode == PruneMode.REWIND and layer_index >= self.pruning.first_layer:
                replacements[layer_index] = x
            return x

        source_images = self.source(codes, noise, store_activations, self.dtype)
        return source_images, self._generate_pruned(codes, gates, noise, replacements)

    def _generate_pruned(self, codes: Tensor, gates: Tensor, noise: Noise, replacements: dict[int, Tensor]) -> Tensor:
        def prune_layer(layer_index: int, x: Tensor) -> Tensor:
            if self.pruning.mode == PruneMode.NONE or layer_index < self.pruning.first_layer:
                return x
            replacement = replacements.pop(layer_index, None)
            return to_channels_last(self.prune_op(x, self.pruning.percentile, replacement, gates[:, layer_index]))

        return self.target(codes, noise, prune_layer, self.dtype)


@torch.no_grad()
def generate_batches(
    sampler: Sampler,
    latents: Tensor,
    size: int,
    progress: Progress,
    *,
    stored_noise: bool = False,
    stage: Stage = Stage.SAMPLE,
) -> Iterator[Tensor]:
    """Yield the images of `latents` in N×3×`size`×`size` uint8 batches.

    Only one batch exists at the generator's resolution at a time. Noise is random unless `stored_noise`.
    """
    for inputs in _iterate_batch_inputs(sampler, latents, progress, stage, stored_noise=stored_noise):
        yield to_pixels(sampler(*inputs), size)


def generate_random_images(
    sampler: Sampler, count: int, size: int, progress: Progress, stage: Stage = Stage.SAMPLE
) -> Tensor:
    """Return `count`×3×`size`×`size` uint8 images from random latents."""
    latents = sampler.sample_latents(count)
    return concatenate_batches(generate_batches(sampler, latents, size, progress, stage=stage), count)


@torch.no_grad()
def generate_twin_images(
    sampler: Sampler, latents: Tensor, twin_count: int, size: int, progress: Progress
) -> tuple[Tensor, Tensor]:
    """Return uint8 source images of all `latents`, and target images of the first `twin_count`."""
    source_pixels = latents.new_empty(len(latents), 3, size, size, dtype=torch.uint8)
    target_pixels = latents.new_empty(twin_count, 3, size, size, dtype=torch.uint8)
    start = 0
    for batch, gates, noise in _iterate_batch_inputs(sampler, latents, progress, Stage.SAMPLE, stored_noise=False):
        stop = start + len(batch)
        if start < twin_count:
            source_images, target_images = sampler.generate_twins(batch, gates, noise)
            target_pixels[start:stop] = to_pixels(target_images, size)[: twin_count - start]
        else:
            source_images = sampler.source(sampler.source.map_latents(batch), noise)
        source_pixels[start:stop] = to_pixels(source_images, size)
        start = stop
    return source_pixels, target_pixels


def _iterate_batch_inputs(
    sampler: Sampler, latents: Tensor, progress: Progress, stage: Stage, *, stored_noise: bool
) -> Iterator[tuple[Tensor, Tensor, Noise]]:
    """Yield the latents, gates and noise of each batch."""
    gates = sampler.sample_gates(len(latents))
    batch_size = sampler.target.spec.batch_size
    for start in progress.track_range(stage, len(latents), step=batch_size):
        batch = slice(start, start + batch_size)
        noise = None if stored_noise else sampler.target.sample_noise(len(gates[batch]))
        yield latents[batch], gates[batch], noise


def get_sample_size(gan: GanSpec, classifier: ClassifierSpec) -> int:
    """Return the size at which samples are stored. The classifier upsamples smaller inputs itself."""
    return min(gan.size, classifier.preprocessing.size)
