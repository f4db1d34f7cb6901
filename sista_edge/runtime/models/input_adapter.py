"""A small network before the classifier that maps target-domain images back to the source domain."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sista_edge.runtime.models.equalizer import Equalizer

# The output keeps the rest of the input. A classifier tolerates a little remaining noise better than it tolerates
# the smooth artifacts of a complete restoration.
BLEND = 0.85


class InputAdapter(nn.Module):
    """An equalizer, then a residual U-Net, on N×3×H×W images from -1 to 1. A new adapter is the identity function."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.equalizer = Equalizer()
        self.unet = UNet(widths)

    def forward(self, images: Tensor) -> Tensor:
        return images + BLEND * (self.unet(images, self.equalizer(images)).clamp(-1, 1) - images)


def _resize_to(coarse: Tensor, reference: Tensor) -> Tensor:
    return F.interpolate(coarse, tuple(map(int, reference.shape[2:])))


def _create_convolution(input_width: int, output_width: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(input_width, output_width, size, stride, padding=size // 2)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


class UNet(nn.Module):
    """`widths` are the channel counts at 1/2, 1/4, ... of the image size."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.stem = _create_convolution(6, widths[0], size=5, stride=2)
        self.encoders = nn.ModuleList(
            nn.Sequential(
                nn.ReLU(), _create_convolution(fine, coarse, stride=2), nn.ReLU(), _create_convolution(coarse, coarse)
            )
            for fine, coarse in pairwise(widths)
        )
        self.projections = nn.ModuleList(_create_convolution(coarse, fine, size=1) for fine, coarse in pairwise(widths))
        self.decoders = nn.ModuleList(_create_convolution(width, width) for width in widths[:-1])
        self.head = _create_convolution(widths[0], 3 * 2**2)
        nn.init.zeros_(self.head.weight)

    def forward(self, images: Tensor, equalized: Tensor) -> Tensor:
        """Return `equalized` plus a correction. Both arguments may be crops."""
        skips = [self.stem(torch.cat([images, 2 * equalized], 1).contiguous(memory_format=torch.channels_last))]
        for encoder in self.encoders:
            skips.append(encoder(skips[-1]))
        x = skips.pop()
        for level in reversed(range(len(skips))):
            x = skips[level] + _resize_to(self.projections[level](x), skips[level])
            x = x + self.decoders[level](x.relu())
        height, width = map(int, images.shape[2:])
        return equalized + 0.5 * F.pixel_shuffle(self.head(x), 2)[:, :, :height, :width]
