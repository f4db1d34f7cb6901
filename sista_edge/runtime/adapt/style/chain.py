"""The order of the operators, and the style model that sets a chain of them for each image."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from sista_edge.runtime.adapt.style import operators, shot_operators
from sista_edge.runtime.adapt.style.operators import PARAMETER_COUNT
from sista_edge.runtime.data.tensors import to_pixels, to_signed

JITTER_SCALE = 0.25  # the largest standard deviation of a parameter at a variation of 1
RANDOM_STYLE_COUNT = 512
RANDOM_OPERATOR_PROBABILITY = 0.07
BATCH_SIZE = 16


@dataclass(frozen=True)
class Operator:
    name: str
    function: Callable[[Tensor, Tensor], Tensor]
    penalty: float = 1.0  # the search's relative cost of enabling it
    # Removing an image's detail and then copying the shot's would reproduce any shot, so no chain does both.
    removes_detail: bool = False
    copies_detail: bool = False
    has_angle: bool = False  # as its second parameter. It varies between frames more than the others
    # The search starts from these values of the parameters after the strength, or else from random ones.
    initial_values: tuple[float, ...] = ()


PARAMETRIC_OPERATORS = (
    Operator("smoothing", operators.remove_texture, penalty=2, removes_detail=True),
    Operator("outlines", operators.add_outlines, penalty=2),
    Operator("line drawing", operators.draw_lines, penalty=3, removes_detail=True),
    Operator("high-pass", operators.apply_high_pass, penalty=3),
    Operator("haze", operators.add_haze, removes_detail=True),
    Operator("precipitation", operators.add_precipitation, penalty=1.5, has_angle=True),
    Operator("turbulence", operators.add_turbulence, penalty=1.5),
    Operator("blur", operators.apply_blur, removes_detail=True),
    Operator("defocus", operators.apply_defocus, removes_detail=True),
    Operator("motion blur", operators.apply_motion_blur, removes_detail=True, has_angle=True),
    Operator("saturation", operators.scale_saturation),
    Operator("gamma", operators.apply_gamma),
    Operator("contrast", operators.scale_contrast, removes_detail=True),
    Operator("exposure", operators.scale_exposure, removes_detail=True),
    Operator("brightness", operators.shift_brightness),
    Operator("color cast", operators.apply_color_cast),
    Operator("noise", operators.add_noise, initial_values=(1.0, 0.0)),  # white, and independent in each channel
    Operator("impulse noise", operators.add_impulse_noise),
    Operator("pixelation", operators.apply_pixelation, penalty=2, removes_detail=True),
    Operator("low bit depth", operators.reduce_bit_depth, penalty=2),
    Operator("compression", operators.compress_blocks, removes_detail=True),
    Operator("resampling", operators.soften_pixels),
)


@dataclass(frozen=True)
class OperatorStyle:
    """S styles of K operators. Each restyled image takes one of the S at random."""

    operators: tuple[Operator, ...]
    enabled: Tensor  # S×K booleans, on the CPU
    values: Tensor  # S×K×PARAMETER_COUNT from 0 to 1, on the CPU
    log_zoom: float = 0.0

    @property
    def is_identity(self) -> bool:
        return not self.enabled.any()

    @property
    def operator_names(self) -> tuple[str, ...]:
        """The operators that a quarter of the styles or more enable."""
        is_used = (self.enabled.float().mean(0) >= 0.25).tolist()
        return tuple(operator.name for operator, used in zip(self.operators, is_used, strict=True) if used)

    def apply_style(self, images: Tensor, variation: float = 0.0) -> Tensor:
        indices = torch.randint(len(self.enabled), (len(images),))
        values = self.values[indices]
        # Most images stay near the fitted style, and a few are far from it.
        jitter = JITTER_SCALE * variation * torch.rand(len(images), 1, 1).square() * torch.randn_like(values)
        has_angle = torch.tensor([operator.has_angle for operator in self.operators])
        angles = values[:, has_angle, 1] + variation * torch.randn(len(images), 1) / 4
        angles = torch.where(torch.rand(len(images), 1) < min(variation, 0.5), 1 - angles, angles)  # mirrored
        values = (values + jitter).clamp(0, 1)
        values[:, has_angle, 1] = angles % 1
        return 2 * apply_operators((images + 1) / 2, self.operators, self.enabled[indices], values) - 1

    def apply_to_pixels(self, pixels: Tensor) -> Tensor:
        return torch.cat([to_pixels(self.apply_style(to_signed(batch))) for batch in pixels.split(BATCH_SIZE)])


def create_random_style() -> OperatorStyle:
    """Return styles that depend on no shot, each with at least one operator."""
    scores = torch.rand(RANDOM_STYLE_COUNT, len(PARAMETRIC_OPERATORS))
    enabled = scores <= scores.amin(1, keepdim=True).clamp(min=RANDOM_OPERATOR_PROBABILITY)
    return OperatorStyle(PARAMETRIC_OPERATORS, enabled, torch.rand(*scores.shape, PARAMETER_COUNT))


def create_operators(shots: Tensor) -> tuple[Operator, ...]:
    """Return the chain in order, with the operators that copy from `shots`, which are from 0 to 1."""
    color_map = partial(shot_operators.apply_color_map, shot_operators.extract_palette(shots))
    histogram = partial(shot_operators.match_histogram, shot_operators.extract_luma_quantiles(shots))
    occluders = partial(shot_operators.paste_occluders, shot_operators.extract_occluders(shots))
    texture = partial(shot_operators.overlay_texture, shot_operators.extract_textures(shots))
    return (
        Operator("color map", color_map, penalty=3, removes_detail=True),
        Operator("histogram", histogram, penalty=3),
        *PARAMETRIC_OPERATORS,
        Operator("occluders", occluders, penalty=3, copies_detail=True),
        Operator("texture", texture, penalty=4, copies_detail=True),
    )


def apply_operators(images: Tensor, chain: tuple[Operator, ...], enabled: Tensor, values: Tensor) -> Tensor:
    """Apply each image's own operators, then clip and quantize to 8 bits as a camera does.

    `images` are N×3×H×W and `values` N×K×`PARAMETER_COUNT` for a `chain` of K, both from 0 to 1. `enabled` is N×K
    booleans on the CPU, so that selecting images does not wait for a GPU.
    """
    images = images.clamp(0, 1).contiguous()
    values = values.to(images.device)
    for column in enabled.any(0).nonzero()[:, 0].tolist():
        indices = enabled[:, column].nonzero()[:, 0].to(images.device)
        parameters = values[indices, column].T[:, :, None, None, None]
        images.index_copy_(0, indices, chain[column].function(images.index_select(0, indices), parameters))
    return (255 * images.clamp(0, 1)).round() / 255
