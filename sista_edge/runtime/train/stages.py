"""The training loop of each stage: classifier, generator warm-up, GAN and encoder."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sista_edge.progress import Stage
from sista_edge.runtime.bundle.specs import GanSpec
from sista_edge.runtime.data.augmentation import apply_affine_jitter, apply_random_convolution, generate_clutter
from sista_edge.runtime.data.image_store import LabeledSet
from sista_edge.runtime.data.tensors import to_signed
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.discriminator import Discriminator
from sista_edge.runtime.models.encoder import Encoder
from sista_edge.runtime.models.generator import Generator, mix_styles
from sista_edge.runtime.models.layers import EqualizedLinear, to_channels_last
from sista_edge.runtime.optim.steps import compute_weight_scale, run_step, set_learning_rate
from sista_edge.runtime.system.torch_config import use_autocast
from sista_edge.runtime.train.ada import AdaptiveAugmentation
from sista_edge.runtime.train.checkpointing import CheckpointedRun, StatefulObjects

# The step counts apply at effort 1, which takes about 20 minutes at 32×32 on two cores.
FROM_SCRATCH_STEPS = 2000
FINETUNING_STEPS = 600
CLASSIFIER_BATCH_SIZE = 64
CLASSIFIER_LEARNING_RATE = 4e-3
LABEL_SMOOTHING = 0.1  # as in NRC's source models: a saturated softmax gives adaptation no gradient

WARMUP_STEPS = 1200
WARMUP_BATCH_SIZE = 32
WARMUP_LEARNING_RATE = 0.06
KL_WEIGHT = 0.005  # at a much lower weight, latents from the prior fall outside the aggregate posterior

GAN_STEPS = 6000
GAN_BATCH_SIZE = 16
REFERENCE_WIDTH = 96  # the channels at 4×4 for which the learning rates were tuned
GENERATOR_LEARNING_RATE = 0.012
DISCRIMINATOR_LEARNING_RATE = 0.008
STYLE_MIXING_PROBABILITY = 0.5
R1_INTERVAL = 8
R1_GAMMA = 2.0  # at 32×32, and proportional to the image size
EMA_FRACTION = 0.02  # the time constant of the generator's moving average, as a fraction of the steps

ENCODER_STEPS = 1500
ENCODER_BATCH_SIZE = 32
ENCODER_LEARNING_RATE = 3e-3
UNAUGMENTED_FRACTION = 1 / 8
CODE_LOSS_WEIGHT = 0.1


class Schedule(NamedTuple):
    step_count: int  # at effort 1
    backbone_learning_rate: float
    head_learning_rate: float


def choose_schedule(classifier: Classifier, *, is_pretrained: bool) -> Schedule:
    # A network without batch norm is a transformer or similar to one, and needs a lower learning rate.
    has_batch_norm = bool(classifier.get_norm_layers())
    if is_pretrained:
        learning_rate = (0.016 if has_batch_norm else 0.003) * compute_weight_scale(classifier)
        return Schedule(FINETUNING_STEPS, learning_rate, head_learning_rate=CLASSIFIER_LEARNING_RATE)
    learning_rate = CLASSIFIER_LEARNING_RATE if has_batch_norm else CLASSIFIER_LEARNING_RATE / 8
    return Schedule(FROM_SCRATCH_STEPS, learning_rate, head_learning_rate=learning_rate)


def train_classifier(classifier: Classifier, data: LabeledSet, schedule: Schedule, run: CheckpointedRun) -> None:
    """Train `classifier` in place, and leave it in eval mode."""
    step_count = run.scale_step_count(schedule.step_count)
    *backbone_parameters, head_weight, head_bias = classifier.parameters()
    optimizer = torch.optim.AdamW(backbone_parameters, weight_decay=0.05, fused=True)
    head_scale = schedule.head_learning_rate / schedule.backbone_learning_rate
    optimizer.add_param_group({"params": [head_weight, head_bias], "scale": head_scale})
    parallel_classifier = run.distributed.wrap_network(classifier.train())
    batch_size = run.compute_batch_size(CLASSIFIER_BATCH_SIZE, classifier.spec.preprocessing.size)
    objects: StatefulObjects = {"classifier": classifier, "optimiser": optimizer}
    for step in run.iterate_steps(Stage.TRAIN_CLASSIFIER, step_count, objects):
        pixels, labels = data.sample_batch(batch_size)
        pixels = apply_affine_jitter(pixels)
        with use_autocast(run.device, run.precision):
            logits = parallel_classifier(pixels)
        set_learning_rate(optimizer, schedule.backbone_learning_rate, step, step_count)
        run_step(optimizer, F.cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING))
    optimizer.zero_grad()
    classifier.eval()


def train_source_gan(spec: GanSpec, data: LabeledSet, run: CheckpointedRun) -> tuple[Generator, Discriminator, Encoder]:
    """Create and train the networks of `spec`. The returned generator is the moving average."""
    generator = Generator(spec).to(run.device)
    discriminator = Discriminator(spec).to(run.device)
    encoder = Encoder(spec).to(run.device)
    _warm_up_gan(generator, discriminator, data, run)
    ema_generator = _train_gan(generator, discriminator, data, run)
    _train_encoder(encoder, ema_generator, run)
    return ema_generator, discriminator, encoder


class VariationalAutoencoder(nn.Module):
    """The blocks of `discriminator` are the encoder, and `generator` is the decoder."""

    def __init__(self, generator: Generator, discriminator: Discriminator) -> None:
        super().__init__()
        self.generator = generator
        self.blocks = nn.Sequential(*discriminator.blocks)
        self.posterior = EqualizedLinear(generator.spec.widths[0] * 4 * 4, 2 * generator.spec.latent_size)
        with torch.no_grad():  # start near a gray image and a standard normal posterior
            for layer in (self.posterior, *generator.to_rgb):
                layer.get_parameter("weight").mul_(0.1)

    def forward(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the loss on `images`, with the activations in `dtype`."""
        features = self.blocks(to_channels_last(images.to(dtype))).flatten(1).float()
        mean, log_variance = self.posterior(features).chunk(2, dim=1)  # N×L each
        log_variance = log_variance.clamp(-10, 4)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        codes = self.generator.map_latents(z)
        reconstructions = self.generator(codes, self.generator.sample_noise(len(z)), dtype=dtype)
        kl_divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        return F.mse_loss(reconstructions, images) / (images.var() + 1e-4) + KL_WEIGHT * kl_divergence


def _warm_up_gan(generator: Generator, discriminator: Discriminator, data: LabeledSet, run: CheckpointedRun) -> None:
    """Pretrain both networks as an autoencoder: from random weights, a GAN converges too slowly on a CPU.

    This gives the generator every mode of the data, and the discriminator useful features.
    """
    step_count = run.scale_step_count(WARMUP_STEPS)
    autoencoder = VariationalAutoencoder(generator, discriminator).to(run.device)
    optimizer = torch.optim.Adam(autoencoder.parameters(), betas=(0.9, 0.99), fused=True)
    parallel_autoencoder = run.distributed.wrap_network(autoencoder)
    batch_size = run.compute_batch_size(WARMUP_BATCH_SIZE, generator.spec.size)
    objects: StatefulObjects = {"networks": autoencoder, "optimiser": optimizer}
    for step in run.iterate_steps(Stage.WARM_UP_GENERATOR, step_count, objects):
        pixels, _ = data.sample_batch(batch_size)
        set_learning_rate(optimizer, WARMUP_LEARNING_RATE * _compute_width_scale(generator.spec), step, step_count)
        run_step(optimizer, parallel_autoencoder(to_signed(pixels), run.dtype))


def _train_gan(generator: Generator, discriminator: Discriminator, data: LabeledSet, run: CheckpointedRun) -> Generator:
    """Train with the non-saturating loss, lazy R1, style mixing and ADA. Return the moving average of `generator`."""
    step_count = run.scale_step_count(GAN_STEPS)
    generator_optimizer = torch.optim.Adam(generator.parameters(), betas=(0.0, 0.99), fused=True)
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), betas=(0.0, 0.99), fused=True)
    width_scale = _compute_width_scale(generator.spec)
    batch_size = run.compute_batch_size(GAN_BATCH_SIZE, generator.spec.size)
    r1_gamma = R1_GAMMA * generator.spec.size / 32
    augmentation = AdaptiveAugmentation(step_count, epoch_count=step_count * batch_size / len(data.images))
    parallel_generator = run.distributed.wrap_network(generator)
    parallel_discriminator = run.distributed.wrap_network(discriminator)
    ema_generator = copy.deepcopy(generator).requires_grad_(False)
    objects: StatefulObjects = {
        "networks": nn.ModuleList([generator, discriminator, ema_generator]),
        "augmentation": augmentation,
        "generator_optimiser": generator_optimizer,
        "discriminator_optimiser": discriminator_optimizer,
    }
    for step in run.iterate_steps(Stage.TRAIN_GENERATOR, step_count, objects):
        set_learning_rate(generator_optimizer, GENERATOR_LEARNING_RATE * width_scale, step, step_count)
        set_learning_rate(discriminator_optimizer, DISCRIMINATOR_LEARNING_RATE * width_scale, step, step_count)
        pixels, _ = data.sample_batch(batch_size)
        real_images = augmentation(to_signed(pixels))
        codes = _sample_mixed_codes(generator, batch_size)
        fake_images = parallel_generator(codes, generator.sample_noise(batch_size), dtype=run.dtype)

        # Both losses share one discriminator pass over `fake_images`, which saves a quarter of the step.
        fake_logits = parallel_discriminator(augmentation(fake_images).to(run.dtype))
        generator_optimizer.zero_grad()
        generator_loss = F.softplus(-fake_logits).mean()
        generator_loss.backward(inputs=list(generator.parameters()), retain_graph=True)

        is_r1_step = step % R1_INTERVAL == 0
        real_logits = discriminator(real_images.requires_grad_(is_r1_step).to(run.dtype))
        discriminator_loss = F.softplus(fake_logits).mean() + F.softplus(-real_logits).mean()
        if is_r1_step:
            (gradient,) = torch.autograd.grad(real_logits.sum(), real_images, create_graph=True)
            discriminator_loss += R1_INTERVAL * r1_gamma / 2 * gradient.square().sum((1, 2, 3)).mean()
        run_step(discriminator_optimizer, discriminator_loss)
        generator_optimizer.step()

        mean_sign = run.distributed.average_tensor(real_logits.detach().sign().mean())
        augmentation.update_probability(mean_sign, step)
        for average, parameter in zip(ema_generator.parameters(), generator.parameters(), strict=True):
            average.lerp_(parameter.detach(), min(1.0, 1 / (EMA_FRACTION * step_count)))
    ema_generator.estimate_mean()
    return ema_generator


def _compute_width_scale(spec: GanSpec) -> float:
    """Return the factor for the learning rates. Config-f gets about the published 0.002."""
    return min(1.0, REFERENCE_WIDTH / spec.widths[0])


def _sample_mixed_codes(generator: Generator, count: int) -> Tensor:
    """Return `count` codes. With `STYLE_MIXING_PROBABILITY`, later rows come from second latents."""
    codes = generator.sample_codes(count)
    if torch.rand(()) >= STYLE_MIXING_PROBABILITY:
        return codes
    return mix_styles(codes, generator.sample_codes(count), int(torch.randint(1, codes.shape[1], ())))


def _train_encoder(encoder: Encoder, generator: Generator, run: CheckpointedRun) -> None:
    """Train `encoder` in place to invert `generator`, and leave it in eval mode.

    A shot is outside the source domain, so the augmentation makes the codes invariant to color and clutter.
    """
    step_count = run.scale_step_count(ENCODER_STEPS)
    optimizer = torch.optim.AdamW(encoder.parameters(), fused=True)
    parallel_encoder = run.distributed.wrap_network(encoder.train())
    batch_size = run.compute_batch_size(ENCODER_BATCH_SIZE, generator.spec.size)
    unaugmented_count = max(1, round(UNAUGMENTED_FRACTION * batch_size))
    for step in run.iterate_steps(Stage.TRAIN_ENCODER, step_count, {"encoder": encoder, "optimiser": optimizer}):
        with torch.no_grad():
            codes = generator.sample_codes(batch_size)
            images = generator(codes, generator.sample_noise(batch_size), dtype=run.dtype).clamp(-1, 1)
            augmented = apply_random_convolution(images[unaugmented_count:])
            augmented += generate_clutter(augmented)
        with use_autocast(run.device, run.precision):
            predicted_codes = parallel_encoder(torch.cat([images[:unaugmented_count], augmented]), generator.w_mean)
        code_loss = F.mse_loss(predicted_codes, codes) / codes.var(0).mean()
        image_loss = F.mse_loss(generator(predicted_codes, dtype=run.dtype), images) / images.var()
        set_learning_rate(optimizer, ENCODER_LEARNING_RATE, step, step_count)
        run_step(optimizer, image_loss + CODE_LOSS_WEIGHT * code_loss)
    encoder.eval()
