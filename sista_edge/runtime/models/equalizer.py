"""The linear part of the input adapter. It works on the cosine transform of a whole image, from -1 to 1."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sista_edge.runtime.data.image_ops import build_dct_matrix, from_opponent_colors, to_opponent_colors

RESPONSE_SIZE = 96  # frequencies per axis at which the filter is stored
BAND_COUNT = 7  # octaves, from the highest frequency down
DESCRIPTOR_SIZE = 3 + 3 * BAND_COUNT
HIDDEN_SIZE = 64
MAX_LOG_GAIN = 3.0


def create_mlp(input_size: int, output_size: int) -> nn.Sequential:
    """Create a perceptron with two hidden layers whose initial output is zero."""
    output_layer = nn.Linear(HIDDEN_SIZE, output_size)
    nn.init.zeros_(output_layer.weight)
    nn.init.zeros_(output_layer.bias)
    hidden_layers = [nn.Linear(input_size, HIDDEN_SIZE), nn.SiLU(), nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE), nn.SiLU()]
    return nn.Sequential(*hidden_layers, output_layer)


def to_spectrum(images: Tensor) -> Tensor:
    """Return the cosine transform of each opponent color. Element (0, 0) is its mean times the side."""
    transform = build_dct_matrix(int(images.shape[-1]), images.device)
    return transform @ (to_opponent_colors(images.contiguous()) @ transform.T)


def from_spectrum(spectrum: Tensor) -> Tensor:
    transform = build_dct_matrix(int(spectrum.shape[-1]), spectrum.device)
    return from_opponent_colors(transform.T @ (spectrum @ transform))


def build_band_masks(size: int, device: torch.device) -> Tensor:
    """Return `BAND_COUNT`×`size`² overlapping weights. They sum to 1 at every frequency but 0."""
    return torch.tensor(_compute_band_masks(size), device=device)


@cache
def _compute_band_masks(size: int) -> NDArray[np.float32]:
    frequencies = np.arange(size) / size
    radii = np.hypot(frequencies[:, None], frequencies).ravel()
    octaves = (-np.log2(radii + 1e-9)).clip(0, BAND_COUNT - 1)
    return ((1 - np.abs(octaves - np.arange(BAND_COUNT)[:, None])).clip(0) * (radii > 0)).astype(np.float32)


def build_resampling_matrix(size: int, input_size: int, device: torch.device) -> Tensor:
    """Return `size`×`input_size` weights that interpolate between the frequencies of two cosine transforms."""
    positions = (np.arange(size) * input_size / size).clip(max=input_size - 1)
    weights = (1 - np.abs(positions[:, None] - np.arange(input_size))).clip(0)
    return torch.tensor(weights.astype(np.float32), device=device)


def describe_spectrum(spectrum: Tensor) -> Tensor:
    """Return N×`DESCRIPTOR_SIZE`: the mean color, then the log amplitude of each color in each band."""
    size = int(spectrum.shape[-1])
    variances = spectrum.flatten(2).square() @ (build_band_masks(size, spectrum.device).T / size**2)
    return torch.cat([spectrum[:, :, 0, 0] / size, (variances + 1e-6).log().flatten(1) / 4 + 1.7], 1)


class Equalizer(nn.Module):
    """A linear filter with any frequency response, then gains per octave and a mean color that depend on the image."""

    response: Tensor  # by output color, input color, vertical frequency and horizontal frequency

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("response", torch.eye(3)[:, :, None, None].repeat(1, 1, RESPONSE_SIZE, RESPONSE_SIZE))
        self.predictor = create_mlp(DESCRIPTOR_SIZE, 4 + 2 * BAND_COUNT)

    def forward(self, images: Tensor) -> Tensor:
        size = int(images.shape[-1])
        masks = build_band_masks(size, images.device)
        spectrum = to_spectrum(images)
        gains, mean_color = self.predict_correction(describe_spectrum(spectrum))
        corrected = self.apply_response(spectrum) * (gains @ masks).view(-1, 3, size, size)
        return from_spectrum(corrected) + from_opponent_colors(mean_color[:, :, None, None])

    def apply_response(self, spectrum: Tensor) -> Tensor:
        resampling = build_resampling_matrix(int(spectrum.shape[-1]), RESPONSE_SIZE, spectrum.device)
        response = resampling @ self.response @ resampling.T
        first, second, third = (response[:, color] * spectrum[:, color : color + 1] for color in range(3))
        return first + second + third

    def predict_correction(self, descriptors: Tensor) -> tuple[Tensor, Tensor]:
        """Return N×3×`BAND_COUNT` gains, and N×3 mean opponent colors."""
        outputs = self.predictor(descriptors)
        offsets, shared_gain, gray_gains, color_gains = outputs.split([3, 1, BAND_COUNT, BAND_COUNT], 1)
        log_gains = shared_gain[:, None] + torch.stack([gray_gains, color_gains, color_gains], 1)
        return log_gains.clamp(max=MAX_LOG_GAIN).exp(), descriptors[:, :3] + offsets
