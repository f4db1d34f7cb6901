"""The bundle's StyleGAN2 as a content source."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sista_edge.progress import Progress, Stage
from sista_edge.runtime.adapt.content import ContentKind, ContentStage
from sista_edge.runtime.adapt.stage import AdaptationContext, AdaptationInputs
from sista_edge.runtime.bundle.specs import ClassifierSpec
from sista_edge.runtime.data.image_store import ImageSet
from sista_edge.runtime.data.tensors import to_pixels, to_signed
from sista_edge.runtime.models.sampler import Sampler, generate_random_images, generate_twin_images, get_sample_size

MIN_REPLAY_IMAGES_PER_CLASS = 20


def count_replay_images(sample_count: int, spec: ClassifierSpec) -> int:
    return max(sample_count, MIN_REPLAY_IMAGES_PER_CLASS * len(spec.classes))


@dataclass(frozen=True)
class GeneratorContent:
    """A `ContentSource` whose images have the size of `held_out`."""

    sampler: Sampler
    held_out: Tensor
    held_out_codes: Tensor  # N×S×L in W+. The inversion starts from them

    @property
    def size(self) -> int:
        return self.held_out.shape[-1]

    def get_images(self, input_size: int) -> Tensor:
        return torch.cat([to_pixels(to_signed(batch), input_size) for batch in self.held_out.split(16)])

    def load_images(self, count: int, progress: Progress) -> Tensor:
        sampler = Sampler(self.sampler.source) if self.sampler.is_finetuned else self.sampler
        return generate_random_images(sampler, count, self.size, progress)

    def sample_twins(self, count: int, target_fraction: float, progress: Progress) -> tuple[Tensor, Tensor]:
        if not self.sampler.is_finetuned:
            images = self.load_images(count, progress)
            return images, images
        latents = self.sampler.sample_latents(count)
        target_count = math.ceil(target_fraction * count)
        return generate_twin_images(self.sampler, latents, target_count, self.size, progress)

    def sample_target(self, inputs: AdaptationInputs, count: int, progress: Progress) -> ImageSet:
        if self.sampler.is_finetuned:
            return generate_random_images(self.sampler, count, self.size, progress)
        return inputs.get_target_images(self.size)

    def sample_replay(self, count: int, spec: ClassifierSpec, progress: Progress) -> Tensor:
        sampler = Sampler(self.sampler.source)
        replay_count = count_replay_images(count, spec)
        return generate_random_images(sampler, replay_count, spec.preprocessing.size, progress, Stage.SAMPLE_REPLAY)


@dataclass(frozen=True)
class GeneratorSampling(ContentStage):
    kind = ContentKind.GENERATOR

    @torch.no_grad()
    def create_content(self, held_out_count: int, context: AdaptationContext) -> GeneratorContent:
        assert context.sampler is not None
        generator = context.sampler.source
        size = get_sample_size(generator.spec, context.networks.classifier.spec)
        codes = generator.sample_codes(held_out_count)
        batch_size = generator.spec.batch_size
        starts = context.progress.track_range(Stage.SAMPLE_HELD_OUT, held_out_count, step=batch_size)
        batches = [to_pixels(generator(codes[start : start + batch_size]), size) for start in starts]
        return GeneratorContent(context.sampler, torch.cat(batches), codes)

    def count_work(self, sample_count: int) -> dict[Stage, int]:
        return {Stage.SAMPLE: sample_count}
