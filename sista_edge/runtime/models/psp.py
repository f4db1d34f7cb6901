"""The pSp (Richardson et al., 2021) and e4e (Tov et al., 2021) encoders, for imported weights.

A feature pyramid on an IR-SE-50 trunk, with a head per style. Attributes are named as in their checkpoints.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sista_edge.runtime.bundle.specs import EncoderSpec
from sista_edge.runtime.data.tensors import resize_images
from sista_edge.runtime.models.layers import EqualizedLinear

INPUT_SIZE = 256
LATENT_SIZE = 512
STAGES = ((64, 3), (128, 4), (256, 14), (512, 3))  # the width and the unit count of each stage
PYRAMID_UNITS = (6, 20, 23)  # the index of the last unit of stages 2, 3 and 4


class SqueezeExcitation(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(width, width // 16, 1, bias=False)
        self.fc2 = nn.Conv2d(width // 16, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc2(self.fc1(x.mean((2, 3), keepdim=True)).relu()).sigmoid()


class ResidualUnit(nn.Module):
    def __init__(self, input_width: int, width: int, stride: int) -> None:
        super().__init__()
        self.shortcut_layer: nn.Module = nn.MaxPool2d(1, stride)
        if input_width != width:
            projection = nn.Conv2d(input_width, width, 1, stride, bias=False)
            self.shortcut_layer = nn.Sequential(projection, nn.BatchNorm2d(width))
        self.res_layer = nn.Sequential(
            nn.BatchNorm2d(input_width),
            nn.Conv2d(input_width, width, 3, padding=1, bias=False),
            nn.PReLU(width),
            nn.Conv2d(width, width, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(width),
            SqueezeExcitation(width),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.res_layer(x) + self.shortcut_layer(x)


class StyleHead(nn.Module):
    """map2style: reduces one pyramid level to row `style_index` of the code. Level 0 is 16×16."""

    def __init__(self, style_index: int) -> None:
        super().__init__()
        self.level = (style_index >= 3) + (style_index >= 7)  # coarse, medium or fine
        self.convs = nn.Sequential()
        for _ in range(4 + self.level):
            self.convs += nn.Sequential(nn.Conv2d(LATENT_SIZE, LATENT_SIZE, 3, 2, padding=1), nn.LeakyReLU())
        self.linear = EqualizedLinear(LATENT_SIZE, LATENT_SIZE)

    def forward(self, pyramid: list[Tensor]) -> Tensor:
        return self.linear(self.convs(pyramid[self.level]).flatten(1))


class PspEncoder(nn.Module):
    start: Tensor  # S×L: the checkpoint's mean code, or zeros
    mean_share: Tensor  # 1 if the offsets are relative to the generator's `w_mean`, else 0

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec
        self.input_layer = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.PReLU(64))
        self.body = nn.ModuleList()
        input_width = 64
        for width, unit_count in STAGES:
            self.body += [ResidualUnit(input_width, width, stride=2)]
            self.body += [ResidualUnit(width, width, stride=1) for _ in range(unit_count - 1)]
            input_width = width
        self.latlayer1 = nn.Conv2d(256, LATENT_SIZE, 1)
        self.latlayer2 = nn.Conv2d(128, LATENT_SIZE, 1)
        self.styles = nn.ModuleList(map(StyleHead, range(spec.style_count)))
        self.register_buffer("start", torch.zeros(spec.style_count, LATENT_SIZE))
        self.register_buffer("mean_share", torch.zeros(()))

    def forward(self, images: Tensor, w_mean: Tensor) -> Tensor:
        """Map N×3×H×W `images` to N×S×L codes in W+, one image at a time."""
        offsets = torch.cat([self._compute_offsets(image) for image in resize_images(images, INPUT_SIZE).split(1)])
        return self.start + self.mean_share * w_mean + offsets

    def _compute_offsets(self, images: Tensor) -> Tensor:
        x = self.input_layer(images)
        stage_outputs = []
        for index, unit in enumerate(self.body):
            x = unit(x)
            if index in PYRAMID_UNITS:
                stage_outputs.append(x)
        pyramid = [stage_outputs.pop()]
        for lateral in (self.latlayer1, self.latlayer2):
            upsampled = F.interpolate(pyramid[-1], scale_factor=2, mode="bilinear", align_corners=True)
            pyramid.append(upsampled + lateral(stage_outputs.pop()))
        offsets = torch.stack([head(pyramid) for head in self.styles], 1)
        if self.spec.kind == "e4e":  # its later heads predict differences from the first row
            offsets[:, 1:] += offsets[:, :1]
        return offsets
