"""The StyleGAN2 discriminator (Karras et al., 2020), with access to the output of each block."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sista_edge.runtime.bundle.specs import GanSpec
from sista_edge.runtime.models.layers import EqualizedConv, EqualizedLinear, downsample_features, to_channels_last

STDDEV_GROUP_SIZE = 4


class DiscriminatorBlock(nn.Module):
    """Maps N×I×H×W to N×O×H/2×W/2, with a residual connection if `spec.residual_discriminator`."""

    def __init__(self, spec: GanSpec, input_width: int, output_width: int) -> None:
        super().__init__()
        self.conv = EqualizedConv(input_width, input_width, 3, spec.clamp)
        self.down = EqualizedConv(input_width, output_width, 3, spec.clamp, down=True)
        self.skip = nn.Parameter(torch.randn(output_width, input_width, 1, 1)) if spec.residual_discriminator else None
        self.skip_gain = 1 / math.sqrt(2 * input_width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.down(self.conv(x))
        if self.skip is None:
            return y
        skip = (self.skip * self.skip_gain).to(x.dtype)
        return F.conv2d(downsample_features(x), skip).add(y, alpha=math.sqrt(0.5))


class Discriminator(nn.Module):
    def __init__(self, spec: GanSpec) -> None:
        super().__init__()
        self.spec = spec
        widths = spec.widths[::-1]
        self.blocks = nn.ModuleList([EqualizedConv(3, widths[0], 1, spec.clamp)])  # fRGB
        self.blocks.extend(DiscriminatorBlock(spec, *width_pair) for width_pair in pairwise(widths))
        self.conv = EqualizedConv(widths[-1] + 1, widths[-1], 3, spec.clamp)
        self.hidden = EqualizedLinear(widths[-1] * 4 * 4, widths[-1], has_activation=True)
        self.logit = EqualizedLinear(widths[-1], spec.classes or 1)

    def compute_features(self, images: Tensor, last_block: int | None = None) -> list[Tensor]:
        """Return the output of each block from fRGB, at index 0, to `last_block` or else the 4×4 block."""
        features = [to_channels_last(images)]
        for block in list(self.blocks)[: None if last_block is None else last_block + 1]:
            features.append(block(features[-1]))
        return features[1:]

    def forward(self, images: Tensor) -> Tensor:
        """Return N×1 logits, or N×`spec.classes` if conditional. The blocks run in the dtype of `images`."""
        x = self.compute_features(images)[-1].float()  # N×C×4×4
        x = self.conv(to_channels_last(torch.cat([x, _compute_minibatch_stddev(x)], dim=1)))
        return self.logit(self.hidden(x.flatten(1)))


def _compute_minibatch_stddev(x: Tensor) -> Tensor:
    """Return the N×1×4×4 minibatch standard deviation of each image's group, which exposes mode collapse."""
    group_size = math.gcd(len(x), STDDEV_GROUP_SIZE)
    grouped = x.reshape(group_size, len(x) // group_size, -1)
    variance = (grouped - grouped.mean(0)).square().mean(0)
    return (variance + 1e-8).sqrt().mean(1).repeat(group_size)[:, None, None, None].expand(-1, 1, 4, 4)
