"""The small inversion encoder that `train` creates."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from sista_edge.runtime.bundle.specs import GanSpec
from sista_edge.runtime.models.layers import to_channels_last


class Encoder(nn.Module):
    def __init__(self, spec: GanSpec) -> None:
        super().__init__()
        self.spec = spec
        widths = spec.widths[::-1]
        layers = _create_conv_layers(3, widths[0], stride=1)
        for input_width, output_width in pairwise(widths):
            layers += _create_conv_layers(input_width, output_width, stride=2)
            layers += _create_conv_layers(output_width, output_width, stride=1)
        hidden_size = 2 * spec.latent_size
        self.trunk = nn.Sequential(*layers, nn.Flatten(), nn.Linear(widths[-1] * 4 * 4, hidden_size), nn.ReLU())
        self.offsets = nn.Linear(hidden_size, spec.style_count * spec.latent_size)
        nn.init.zeros_(self.offsets.weight)
        nn.init.zeros_(self.offsets.bias)

    def forward(self, images: Tensor, w_mean: Tensor) -> Tensor:
        """Map N×3×H×W `images` to N×S×L codes in W+, as offsets from `w_mean`."""
        # Per-channel standardization makes the code invariant to brightness and contrast.
        standardized = F.group_norm(images, 3, eps=1e-4)
        offsets = self.offsets(self.trunk(to_channels_last(standardized)))
        return w_mean + offsets.unflatten(1, (self.spec.style_count, -1))


def _create_conv_layers(input_width: int, output_width: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(input_width, output_width, 3, stride, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(output_width), nn.ReLU(inplace=True)]
