"""The SiSTA paper's recipe in a straightforward implementation: eager float32, and one image at a time.

It takes the weights of our networks, and none of their code.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.runtime.models.discriminator import Discriminator
from sista_edge.runtime.models.generator import Generator

BLUR_KERNEL = torch.outer(*[torch.tensor([1, 3, 3, 1]) / 8] * 2)


def blur_activations(x: Tensor, padding: int) -> Tensor:
    return F.conv2d(x, BLUR_KERNEL.to(x).expand(x.shape[1], 1, 4, 4), padding=padding, groups=x.shape[1])


def apply_activation(x: Tensor, bias: Tensor) -> Tensor:
    return F.leaky_relu(x + bias[:, None, None], 0.2) * math.sqrt(2)


def equalize_weight(weight: Tensor) -> Tensor:
    return weight / math.sqrt(weight[0].numel())


def modulate_weight(layer: torch.nn.Module, weight: Tensor, w: Tensor) -> Tensor:
    return equalize_weight(weight) * F.linear(w, equalize_weight(layer.affine.weight), layer.affine.bias)[:, None, None]


def generate_image(
    generator: Generator,
    code: Tensor,
    noise: Sequence[Tensor],
    hook: Callable[[int, Tensor], Tensor] = lambda index, x: x,
) -> Tensor:
    """Map one S×L `code` to a 1×3×H×W image. `hook` can replace the activations of each layer."""
    x = generator.constant[None]
    image = None
    for index, layer in enumerate(generator.layers):
        weight = modulate_weight(layer, layer.weight, code[index])
        weight = weight * (weight.square().sum((1, 2, 3), keepdim=True) + 1e-8).rsqrt()
        if layer.up:
            x = 4 * blur_activations(F.conv_transpose2d(x, weight.transpose(0, 1), stride=2), 1)
        else:
            x = F.conv2d(x, weight, padding=1)
        x = hook(index, apply_activation(x + layer.noise_strength * noise[index], layer.bias))
        if not layer.up:
            rgb = generator.to_rgb[index // 2]
            colors = F.conv2d(x, modulate_weight(rgb, rgb.weight[:, :, None, None], code[index + 1]), rgb.bias)
            upsampling_kernel = 4 * BLUR_KERNEL.to(x).expand(3, 1, 4, 4)
            image = colors + (
                0 if image is None else F.conv_transpose2d(image, upsampling_kernel, None, 2, 1, groups=3)
            )
    return image


def compute_features(discriminator: Discriminator, image: Tensor, blocks: Sequence[int]) -> list[Tensor]:
    first, *others = list(discriminator.blocks)[: blocks[-1] + 1]
    outputs = [apply_activation(F.conv2d(image, equalize_weight(first.weight)), first.bias)]
    for block in others:
        y = apply_activation(F.conv2d(outputs[-1], equalize_weight(block.conv.weight), padding=1), block.conv.bias)
        y = apply_activation(
            F.conv2d(blur_activations(y, 2), equalize_weight(block.down.weight), stride=2), block.down.bias
        )
        outputs.append(
            (y + F.conv2d(blur_activations(outputs[-1], 1), equalize_weight(block.skip), stride=2)) / math.sqrt(2)
        )
    return [outputs[block] for block in blocks]


def prune_with_numpy(x: Tensor, percentile: float, fill: Tensor | None) -> Tensor:
    """Prune `x` in place, one channel at a time, through NumPy on the host."""
    for channel, plane in enumerate(x[0]):
        threshold = np.percentile(plane.cpu().numpy(), percentile)
        x[0, channel] = torch.where(plane < threshold, 0 if fill is None else fill[0, channel], plane)
    return x


@torch.no_grad()
def generate_rewound_image(
    source: Generator,
    target: Generator,
    code: Tensor,
    noise: Sequence[Tensor],
    layers: Sequence[int],
    percentile: float,
) -> Tensor:
    fills: dict[int, Tensor] = {}
    generate_image(source, code, noise, fills.setdefault)
    return generate_image(
        target, code, noise, lambda index, x: prune_with_numpy(x, percentile, fills[index]) if index in layers else x
    )
