"""The cost of an operator chain: how poorly it explains the statistics of the shots."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.runtime.adapt.style.chain import Operator, apply_operators
from sista_edge.runtime.data.image_ops import crop_randomly
from sista_edge.runtime.data.image_statistics import compute_statistics
from sista_edge.runtime.data.image_store import ImageSet

MAX_CROP_SIZE = 96
COVARIANCE_IMAGE_COUNT = 192
OUTLIER_IMAGE_COUNT = 32
OUTLIER_QUANTILE = 0.9
REFERENCE_IMAGE_COUNT = 4
BATCH_SIZE = 16
MAX_SHOT_GROUPS = 4
MIN_DEVIATION = 0.18  # of every statistic: the error of the chain as a model of the real shift
DEGREES_OF_FREEDOM = 20
MAX_SPECTRUM_FREQUENCY = 0.3  # in cycles per pixel


@dataclass(frozen=True)
class Chains:
    enabled: Tensor  # N×K booleans, for K operators
    values: Tensor  # N×K×PARAMETER_COUNT
    statistics: Tensor  # N×D: the whitened mean statistics of the reference images after each chain

    def __getitem__(self, indices: Tensor) -> "Chains":
        return Chains(self.enabled[indices], self.values[indices], self.statistics[indices])

    def __add__(self, other: "Chains") -> "Chains":
        return Chains(*map(torch.cat, zip(vars(self).values(), vars(other).values(), strict=True)))


class Objective:
    """The negative log posterior of a chain, given a shot's statistics.

    One image's statistics also depend on its content, so their error is measured in units of the source
    images' covariance, under a Student's t distribution.
    """

    def __init__(self, content: ImageSet, operators: tuple[Operator, ...], operator_penalty: float) -> None:
        self.operators = operators
        self.penalties = operator_penalty * torch.tensor([operator.penalty for operator in operators])
        self.removes_detail = torch.tensor([operator.removes_detail for operator in operators])
        self.copies_detail = torch.tensor([operator.copies_detail for operator in operators])
        indices = torch.randperm(max(len(content), COVARIANCE_IMAGE_COUNT))[:COVARIANCE_IMAGE_COUNT]
        images = content[indices % len(content)]
        self.crop_size = min(images.shape[-1], MAX_CROP_SIZE)
        crops = crop_randomly(images, self.crop_size) / 255
        statistics = torch.cat([_describe_images(batch) for batch in crops.split(BATCH_SIZE)])
        covariance = statistics.T.cov() + MIN_DEVIATION**2 * torch.eye(statistics.shape[1])
        self.whitening = torch.linalg.cholesky(covariance).inverse().T
        self.source_mean = statistics.mean(0) @ self.whitening
        deviations = statistics @ self.whitening - self.source_mean
        self.references = crops[_select_representatives(deviations)]
        distances = self._measure_distances(self._describe_whole_images(images[:OUTLIER_IMAGE_COUNT] / 255))
        distance = float(distances.quantile(OUTLIER_QUANTILE))
        # An image is closer to a covariance that was estimated with it, and more so in a small set.
        self.max_source_distance = distance / max(0.1, 1 - distance / min(len(content), COVARIANCE_IMAGE_COUNT))

    def is_outlier(self, target: Tensor) -> bool:
        """Whether the shots are too far from the source images for their content to be the cause."""
        return bool(self._measure_distances(target).mean() > self.max_source_distance)

    def _measure_distances(self, statistics: Tensor) -> Tensor:
        return (statistics - self.source_mean).square().sum(1)

    def _describe_whole_images(self, images: Tensor) -> Tensor:
        """Return the whitened mean statistics of a grid of crops in each of `images`."""
        excess = images.shape[-1] - self.crop_size
        count = math.ceil(images.shape[-1] / self.crop_size)
        offsets = [index * excess // max(1, count - 1) for index in range(count)]
        windows = [slice(offset, offset + self.crop_size) for offset in offsets]
        statistics = [_describe_images(images[:, :, rows, columns]) for rows in windows for columns in windows]
        return torch.stack(statistics).mean(0) @ self.whitening

    def evaluate_chains(self, enabled: Tensor, values: Tensor) -> Chains:
        chain_count = BATCH_SIZE // REFERENCE_IMAGE_COUNT
        batches = map(self._compute_mean_statistics, enabled.split(chain_count), values.split(chain_count))
        return Chains(enabled, values, torch.cat(list(batches)) @ self.whitening)

    def _compute_mean_statistics(self, enabled: Tensor, values: Tensor) -> Tensor:
        images = self.references.repeat(len(enabled), 1, 1, 1)
        chains = (tensor.repeat_interleave(REFERENCE_IMAGE_COUNT, 0) for tensor in (enabled, values))
        styled = apply_operators(images, self.operators, *chains)
        return _describe_images(styled).unflatten(0, (-1, REFERENCE_IMAGE_COUNT)).mean(1)

    def compute_costs(self, chains: Chains, target: Tensor) -> Tensor:
        """Return one cost for each of `chains`. `target` is one group from `group_shots`."""
        distances = (chains.statistics - target.mean(0)).square().sum(-1)
        weight = math.sqrt(len(target)) * (DEGREES_OF_FREEDOM + target.shape[1]) / 2
        costs = weight * (distances / DEGREES_OF_FREEDOM).log1p() + chains.enabled.float() @ self.penalties
        replaces_content = (chains.enabled & self.copies_detail).any(-1) & (chains.enabled & self.removes_detail).any(
            -1
        )
        return costs.masked_fill(replaces_content, math.inf)

    def group_shots(self, shots: Tensor) -> list[Tensor]:
        """Return the whitened statistics of `shots`, in groups that could each come from one domain."""
        statistics = self._describe_whole_images(shots)
        distances = torch.cdist(statistics, statistics).square()
        centers = [0]
        while len(centers) < MAX_SHOT_GROUPS:
            distance, index = distances[centers].amin(0).max(0)
            if distance < 3 * statistics.shape[1]:  # two source images are at most twice that apart on average
                break
            centers.append(int(index))
        assignments = distances[centers].argmin(0)
        return [statistics[assignments == group] for group in range(len(centers))]


def _select_representatives(whitened: Tensor) -> list[int]:
    """Greedily select rows of the centered `whitened` whose sum stays closest to zero (kernel herding)."""
    indices: list[int] = []
    for _ in range(REFERENCE_IMAGE_COUNT):
        distances = (whitened[indices].sum(0) + whitened).norm(dim=1)
        distances[indices] = math.inf
        indices.append(int(distances.argmin()))
    return indices


def _describe_images(images: Tensor) -> Tensor:
    return torch.cat([compute_statistics(images), _compute_radial_spectrum(images)], 1).cpu()


def _compute_radial_spectrum(images: Tensor) -> Tensor:
    """Return the mean log amplitude of the luma in narrow rings. Its minima give the radius of a defocus."""
    size = images.shape[-1]
    window = torch.hann_window(size, device=images.device)
    luma = images.mean(1)
    spectrum = torch.fft.rfft2((luma - luma.mean((1, 2), keepdim=True)) * window * window[:, None], norm="ortho")
    log_amplitudes = (torch.view_as_real(spectrum).square().sum(-1) + 1e-7).log() / 2
    frequencies = torch.fft.fftfreq(size, 1 / size, device=images.device)
    radii = torch.hypot(frequencies[:, None], frequencies[: size // 2 + 1]).flatten()
    centers = torch.arange(2, max(3, MAX_SPECTRUM_FREQUENCY * size), device=images.device)
    return log_amplitudes.flatten(1) @ F.normalize((1 - (radii[:, None] - centers).abs()).clamp(min=0), p=1, dim=0)
