"""The StyleGAN2 generator (Karras et al., 2020), with output skips.

Modulation and demodulation scale the activations instead of the weights, so a batch is one convolution.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sista_edge.kernels.convolution.dispatch import convolve_3x3, convolve_transposed_3x3
from sista_edge.kernels.convolution.matmul import get_cached_transform, is_eager_cpu
from sista_edge.options import Precision
from sista_edge.runtime.bundle.specs import GanSpec
from sista_edge.runtime.models import layers
from sista_edge.runtime.models.layers import ACTIVATION_GAIN, EqualizedLinear
from sista_edge.runtime.system.torch_config import DTYPES

MAPPING_LEARNING_RATE_SCALE = 0.01

type Noise = Sequence[Tensor] | None  # one input per layer, or None for the stored noise
type ActivationHook = Callable[[int, Tensor], Tensor]
"""Maps a layer's index and its N×O×H×W output to the activations that replace that output."""


class StyleBlock(nn.Module):
    """A style block: modulation, 3×3 convolution, demodulation, noise, bias and activation."""

    noise: Tensor

    def __init__(self, spec: GanSpec, input_width: int, output_width: int, size: int, *, up: bool) -> None:
        super().__init__()
        self.affine = EqualizedLinear(spec.latent_size, input_width, initial_bias=1.0)
        self.weight = nn.Parameter(torch.randn(output_width, input_width, 3, 3))
        self.bias = nn.Parameter(torch.zeros(output_width))
        self.noise_strength = nn.Parameter(torch.zeros(()))
        self.register_buffer("noise", torch.randn(size, size))
        self.weight_gain = 1 / math.sqrt(input_width * 9)
        self.up = up  # doubles the resolution
        self.clamp = spec.clamp

    def forward(self, x: Tensor, w: Tensor, noise: Tensor) -> Tensor:
        """Map N×I×H×W `x` to O channels, with N×L `w`, and N×1×H×W or H×W `noise` at the output size."""
        style = self.affine(w) * self.weight_gain  # N×I, s in equation 1
        variance = style.square() @ get_cached_transform(self.weight, _compute_squared_norms).t()  # N×O
        demodulation = ACTIVATION_GAIN * (variance + 1e-8).rsqrt()  # N×O, 1/σ in equations 2 and 3
        dtype = x.dtype  # of the activations only: `variance` overflows in float16
        if dtype == torch.float16:
            # The convolution can overflow too, so the mean demodulation is applied before it.
            mean_demodulation = demodulation.mean(1, keepdim=True)
            style = style * mean_demodulation
            demodulation = demodulation / mean_demodulation
        x = x * style.to(dtype)[:, :, None, None]
        if self.up:
            x = layers.blur_features(convolve_transposed_3x3(x, self.weight), padding=1, gain=4.0)
        else:
            x = convolve_3x3(x, self.weight)
        scale = demodulation.to(dtype)[:, :, None, None]
        x = x.mul_(scale) if is_eager_cpu(x) and not scale.requires_grad else x * scale
        x += (noise * (ACTIVATION_GAIN * self.noise_strength)).to(dtype)
        x += (ACTIVATION_GAIN * self.bias).to(dtype)[:, None, None]
        return layers.apply_activation(x, self.clamp)


def _compute_squared_norms(weight: Tensor) -> Tensor:
    """Return the O×I squared norms of the kernels of an O×I×3×3 `weight`."""
    return (weight * weight).sum((2, 3))


class ToRgb(nn.Module):
    """tRGB: a modulated 1×1 convolution to 3 channels, without demodulation. Its output is float32."""

    def __init__(self, spec: GanSpec, input_width: int) -> None:
        super().__init__()
        self.affine = EqualizedLinear(spec.latent_size, input_width, initial_bias=1.0)
        self.weight = nn.Parameter(torch.randn(3, input_width))
        self.bias = nn.Parameter(torch.zeros(3))
        self.weight_gain = 1 / math.sqrt(input_width)
        self.clamp = spec.clamp

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        # With 3 output channels, modulating the weights costs less than scaling the activations.
        weight = self.affine(w)[:, :, None] * (self.weight_gain * self.weight.t())  # N×I×3
        pixels = x.permute(0, 2, 3, 1).flatten(1, 2)  # N×HW×I
        if weight.requires_grad and is_eager_cpu(x) and len(x) == 1:  # `mm` has a faster backward pass
            rgb = F.linear(pixels.squeeze(0), weight.squeeze(0).T.contiguous().to(x.dtype))
        else:
            rgb = pixels @ weight.to(x.dtype)  # N×HW×3
        rgb = rgb.float() + self.bias
        size = int(x.shape[2])
        return layers.clamp_activations(rgb.reshape(-1, size, size, 3).permute(0, 3, 1, 2), self.clamp)


class Generator(nn.Module):
    """The mapping and synthesis networks. Layer i reads row i of a W+ code, and a tRGB after it row i + 1."""

    w_mean: Tensor
    class_embeddings: Tensor

    def __init__(self, spec: GanSpec) -> None:
        super().__init__()
        self.spec = spec
        self.precision = Precision.FP32  # of the activations, unless `forward` is given a dtype
        latent_size = spec.latent_size
        create_linear = partial(EqualizedLinear, learning_rate_scale=MAPPING_LEARNING_RATE_SCALE, has_activation=True)
        # The first layer of a conditional model also receives the class embedding.
        self.mapping = nn.Sequential(create_linear(2 * latent_size if spec.classes else latent_size, latent_size))
        self.mapping.extend(create_linear(latent_size, latent_size) for _ in range(spec.mapping_layers - 1))
        if spec.classes:
            self.register_buffer("class_embeddings", torch.randn(spec.classes, latent_size))
        self.register_buffer("w_mean", torch.zeros(latent_size))
        self.constant = nn.Parameter(torch.randn(spec.widths[0], 4, 4))
        self.layers = nn.ModuleList([StyleBlock(spec, spec.widths[0], spec.widths[0], 4, up=False)])
        for level, (input_width, output_width) in enumerate(pairwise(spec.widths), start=1):
            self.layers.append(StyleBlock(spec, input_width, output_width, 4 << level, up=True))
            self.layers.append(StyleBlock(spec, output_width, output_width, 4 << level, up=False))
        self.to_rgb = nn.ModuleList(ToRgb(spec, width) for width in spec.widths)

    def map_latents(self, z: Tensor) -> Tensor:
        """Map N×`spec.input_size` latents `z` to N×S×L codes in W+, with S equal rows.

        A conditional model takes its class from the argmax of the columns after L, so normal `z` gives
        uniformly distributed classes.
        """
        if self.spec.classes:
            embeddings = self.class_embeddings[z[:, self.spec.latent_size :].argmax(1)]
            x = torch.cat([normalize_rms(z[:, : self.spec.latent_size]), normalize_rms(embeddings)], 1)
        else:
            x = normalize_rms(z)
        return self.mapping(x)[:, None].expand(-1, self.spec.style_count, -1)

    def sample_codes(self, count: int) -> Tensor:
        return self.map_latents(torch.randn(count, self.spec.input_size, device=self.w_mean.device))

    @torch.no_grad()
    def estimate_mean(self) -> None:
        """Set `w_mean` to the mean of 10,000 random codes."""
        self.w_mean.copy_(self.sample_codes(10_000)[:, 0].mean(0))

    def get_stored_noise(self) -> list[Tensor]:
        return [layer.get_buffer("noise") for layer in self.layers]

    def sample_noise(self, count: int) -> list[Tensor]:
        """Return a `count`×1×H×W noise input for each layer."""
        return [torch.randn(count, 1, *noise.shape, device=noise.device) for noise in self.get_stored_noise()]

    def forward(
        self, codes: Tensor, noise: Noise = None, hook: ActivationHook | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Synthesize N×3×H×W float32 images from N×S×L `codes` in W+, with the activations in `dtype`."""
        w = codes.unbind(1)
        noise = noise or self.get_stored_noise()
        x = layers.to_channels_last(self.constant[None]).to(dtype or DTYPES[self.precision])
        images = None
        for index, (layer, layer_noise) in enumerate(zip(self.layers, noise, strict=True)):
            x = layer(x, w[index], layer_noise)
            if hook:
                x = hook(index, x)
            if index % 2 == 0:  # the last layer at this resolution
                rgb = self.to_rgb[index // 2](x, w[index + 1])
                images = rgb if images is None else rgb + layers.upsample_images(images)
        assert images is not None
        return images


def normalize_rms(rows: Tensor) -> Tensor:
    """Scale each of the N×L `rows` to a root mean square of 1."""
    return rows * (rows.square().mean(1, keepdim=True) + 1e-8).rsqrt()


def mix_styles(coarse_codes: Tensor, fine_codes: Tensor, crossover_index: int) -> Tensor:
    """Return N×S×L codes with the rows of `coarse_codes` before `crossover_index`, then `fine_codes`."""
    return torch.cat([coarse_codes[:, :crossover_index], fine_codes[:, crossover_index:]], dim=1)
