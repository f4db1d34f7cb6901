"""Any timm or torchvision model, with built-in input normalization and access to its features."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from sista_edge.errors import SistaError
from sista_edge.kernels.convolution.dispatch import FastConvolutionMode
from sista_edge.options import Precision
from sista_edge.runtime.bundle.specs import ClassifierSpec
from sista_edge.runtime.data.image_store import ImageSet
from sista_edge.runtime.data.tensors import resize_images, to_signed
from sista_edge.runtime.models.backbones import create_network
from sista_edge.runtime.models.domain_gate import Calibration, DomainGate, Router
from sista_edge.runtime.models.downscaler import Downscaler
from sista_edge.runtime.models.input_adapter import InputAdapter
from sista_edge.runtime.models.layers import to_channels_last
from sista_edge.runtime.models.mixture import GaussianMixture, bound_logits
from sista_edge.runtime.optim.steps import compute_weight_scale, group_parameters_by_layer
from sista_edge.runtime.system.device_memory import get_activation_budget, measure_saved_bytes
from sista_edge.runtime.system.torch_config import use_autocast

LEARNING_RATE_FACTOR = 30
MIN_FAST_CONVOLUTION_SIZE = 128  # below this input size, oneDNN is as fast as `FastConvolutionMode`
MIN_BATCH_NORM_BATCH_SIZE = 8  # where batch statistics are in use


class Classifier(nn.Module):
    """Maps N×3×H×W RGB pixels from 0 to 255, of any dtype, to logits.

    The `compute_` methods are for training. They run the adapter, the network and its head, and ignore the domain
    gate and the calibration.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: ClassifierSpec) -> None:
        super().__init__()
        self.spec = spec
        self.precision = Precision.FP32  # of the `compute_` methods. `forward` ignores it
        self.network: Any = create_network(spec)
        self.adapter = InputAdapter(spec.adapter_widths) if spec.adapter_widths else None
        self.mixture = None
        if spec.mixture_size:
            self.mixture = GaussianMixture(self.feature_count, spec.mixture_size, len(spec.classes))
        self.gate = DomainGate() if spec.gate else None
        self.source = Classifier(spec.remove_adaptation()) if spec.gate == "network" else None
        self.downscaler = Downscaler()
        self.router = Router()
        self.calibration = Calibration() if spec.calibrated else None
        for name, values in (("mean", spec.preprocessing.mean), ("std", spec.preprocessing.std)):
            self.register_buffer(name, 255 * torch.tensor(values)[:, None, None], persistent=False)

    @property
    def feature_count(self) -> int:
        return int(getattr(self.network, "head_hidden_size", self.network.num_features))

    def with_input_size(self, size: int, network_size: int | None = None) -> Self:
        """Return a view that shares these weights. `size` and `network_size`, even None, replace those of `spec`."""
        view = copy.copy(self)
        preprocessing = self.spec.preprocessing.with_size(size)
        view.spec = replace(self.spec, preprocessing=preprocessing, network_size=network_size)
        return view

    def with_gate(
        self, gate: DomainGate | None, source: "Classifier | None" = None, calibration: Calibration | None = None
    ) -> Self:
        """Return a view that shares these weights. `gate` sends source images to `source`, or else past the adapter."""
        view = copy.copy(self)
        vars(view)["_modules"] = dict(self._modules)
        view.gate = gate
        view.source = source
        view.calibration = calibration
        gate_kind = "network" if source else "adapter"
        view.spec = replace(self.spec, gate=gate_kind if gate else None, calibrated=calibration is not None)
        return view

    def compute_target_weights(self, pixels: Tensor) -> Tensor:
        """Return the gate's weight for each of `pixels`, or 1 if there is no gate."""
        return self.gate(pixels)[:, 0] if self.gate else self.mean.new_ones(len(pixels))

    def apply_adapter(self, pixels: Tensor) -> Tensor:
        """Return the pixels that the network receives, from 0 to 255."""
        return pixels if self.adapter is None else 127.5 * (self.adapter(to_signed(pixels)) + 1)

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.float()
        weights = self.gate(pixels) if self.gate else None
        if weights is None:
            logits = self._run_network(self.apply_adapter(pixels))
        elif self.source is None:
            logits = self._run_network(pixels + weights[:, :, None, None] * (self.apply_adapter(pixels) - pixels))
        else:
            # The exported graph skips an unused network too: see `export.branches`.
            is_exporting = torch.compiler.is_exporting()
            zeros = pixels.new_zeros(1)
            target_logits = self._run_network(self.apply_adapter(pixels)) if is_exporting or weights.any() else zeros
            source_logits = self.source(pixels) if is_exporting or (weights < 1).any() else zeros
            logits = self.router(weights, target_logits, source_logits)
        return self.calibration(logits, pixels, 1.0 if weights is None else weights) if self.calibration else logits

    def _run_network(self, pixels: Tensor) -> Tensor:
        dtype = next(self.network.parameters()).dtype  # float16 while it is exported in that precision
        outputs = self.network(self._prepare_network_input(pixels).to(dtype)).float()
        return outputs if self.mixture is None else bound_logits(self.mixture(outputs))

    def compute_features_and_logits(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the N×`feature_count` inputs of the head, and the logits. `pixels` may have any size."""
        with use_autocast(pixels.device, self.precision):
            feature_maps = self._compute_feature_maps(pixels)
            features = self.network.forward_head(feature_maps, pre_logits=True).float()
            if self.mixture is None:
                return features, self.network.forward_head(feature_maps).float()
        return features, self.mixture(features)

    def compute_features(self, pixels: Tensor) -> Tensor:
        """Return the N×`feature_count` inputs of the head. `pixels` may have any size."""
        with use_autocast(pixels.device, self.precision):
            return self.network.forward_head(self._compute_feature_maps(pixels), pre_logits=True).float()

    def compute_learning_rate_scale(self) -> float:
        """Return the factor for a learning rate that was tuned on convnet6.

        Adam's step size is independent of a weight's magnitude, so the factor is proportional to the weight
        scale, and inversely proportional to the layer count.
        """
        if self.spec.is_convnet6:
            return 1.0
        layer_count = len(group_parameters_by_layer(self.network))
        return LEARNING_RATE_FACTOR * compute_weight_scale(self.network) / layer_count

    def get_norm_layers(self) -> list[nn.Module]:
        return [layer for layer in self.network.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]

    def measure_activation_bytes(self) -> int:
        """Return the bytes that one image saves for the backward pass. Requires eval mode."""
        size = self.spec.preprocessing.size
        return measure_saved_bytes(self, self.mean.new_zeros(1, 3, size, size))

    def choose_batch_size(self, batch_size: int, min_capacity: int = 1) -> int:
        """Return the chunk size that splits `batch_size` evenly into the fewest chunks that fit in memory.

        At least `min_capacity` images are assumed to fit.
        """
        capacity = get_activation_budget(self.mean.device) // self.measure_activation_bytes()
        chunk_count = math.ceil(batch_size / max(min_capacity, capacity))
        return math.ceil(batch_size / chunk_count)

    @torch.no_grad()
    def compute_outputs(self, pixels: ImageSet, indices: Tensor | range | None = None) -> tuple[Tensor, Tensor]:
        """Return the features and logits of `pixels` at `indices`, or of all of them, computed in batches."""
        indices = torch.arange(len(pixels)) if indices is None else torch.as_tensor(indices)
        batches = (pixels[batch] for batch in indices.split(self._get_inference_batch_size()))
        features, logits = zip(*map(self.compute_features_and_logits, batches), strict=True)
        return torch.cat(features), torch.cat(logits)

    @torch.no_grad()
    def predict_labels(self, pixels: ImageSet) -> Tensor:
        """Return the labels that `predict` would give. `pixels` may have any size."""
        if self.gate is None:
            return self.compute_outputs(pixels)[1].argmax(1)
        batches = (pixels[batch] for batch in torch.arange(len(pixels)).split(self._get_inference_batch_size()))
        size = self.spec.preprocessing.size
        return torch.cat([self(to_channels_last(resize_images(batch.float(), size))).argmax(1) for batch in batches])

    def _get_inference_batch_size(self) -> int:
        area = self.spec.preprocessing.size**2
        return max(1, 2**20 // area if self.mean.is_cuda else min(128, 2**19 // area))

    @torch.no_grad()
    def check_input_size(self) -> None:
        """Switch to eval mode, and raise `SistaError` if the network rejects the input size of `spec`."""
        size = self.spec.preprocessing.size
        try:
            self.eval()(self.mean.expand(1, 3, size, size))
        except (AssertionError, RuntimeError) as error:
            message = f"{self.spec.architecture} does not accept {size}×{size} images. Use a larger size."
            raise SistaError(message) from error

    def _compute_feature_maps(self, pixels: Tensor) -> Tensor:
        size = self.spec.preprocessing.size
        pixels = self.apply_adapter(resize_images(pixels.float(), size))
        images = to_channels_last(self._prepare_network_input(pixels))
        with (
            FastConvolutionMode() if images.is_cpu and images.shape[-1] >= MIN_FAST_CONVOLUTION_SIZE else nullcontext()
        ):
            return self.network.forward_features(images)

    def _prepare_network_input(self, pixels: Tensor) -> Tensor:
        if self.spec.network_size:
            pixels = self.downscaler(pixels, self.spec.network_size)
        return (pixels - self.mean) / self.std


@contextmanager
def observe_norm_layers(classifier: Classifier, observe: Callable[[nn.Module, Tensor, Tensor], None]) -> Iterator[None]:
    """Call `observe(layer, mean, variance)` with the channel statistics of each batch norm's input, before it runs."""

    def measure_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].float()
        dims = [0, *range(2, x.ndim)]
        mean = x.mean(dims, keepdim=True)
        observe(layer, mean.flatten(), (x - mean).square().mean(dims))

    with ExitStack() as stack:
        for layer in classifier.get_norm_layers():
            stack.enter_context(layer.register_forward_pre_hook(measure_input))
        yield


def compute_channel_distances(layer: nn.Module, mean: Tensor, variance: Tensor) -> Tensor:
    """Return each channel's squared, scale-free distance of `mean` and `variance` from batch norm `layer`'s."""
    running_variance = layer.get_buffer("running_var")
    epsilon = 1e-3 * running_variance.mean() + 1e-5  # pretrained networks have dead channels
    mean_errors = (mean - layer.get_buffer("running_mean")).square() / (running_variance + epsilon)
    return mean_errors + ((variance + epsilon) / (running_variance + epsilon)).log().square() / 4
