"""The learner that trains an input adapter to undo the style, on pixels alone."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from sista_edge.progress import Progress, Stage
from sista_edge.runtime.adapt.learners import EpochLearner, LearnerContext, LearnerOutput
from sista_edge.runtime.adapt.stage import Overrides
from sista_edge.runtime.adapt.style.chain import create_random_style
from sista_edge.runtime.adapt.style.random_styles import MixedStyle
from sista_edge.runtime.adapt.twin_set import TwinSet
from sista_edge.runtime.data.image_ops import crop_randomly
from sista_edge.runtime.data.tensors import to_signed
from sista_edge.runtime.models import equalizer
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.equalizer import Equalizer
from sista_edge.runtime.models.input_adapter import InputAdapter
from sista_edge.runtime.optim.muon import MuonAdam
from sista_edge.runtime.optim.steps import run_step, set_learning_rate

VIEW_SIZE = 128  # of the twins
CROP_SIZE = 48  # of the windows of those twins that the U-Net trains on
BATCH_SIZE = 8
MAX_EQUALIZER_STEPS = 300
ADAM_LEARNING_RATE = 3e-3
MUON_LEARNING_RATE = 0.02
GRADIENT_WEIGHT = 2.0  # of the error in the image's gradients, which classifiers rely on


@dataclass(frozen=True)
class Restoration(EpochLearner):
    """The result is the initial classifier behind a new input adapter. No step runs the classifier, so it is cheap."""

    options = ("steps", "epochs")
    uses_style = True

    steps: int  # per epoch
    twin_count: int = 448
    adapter_widths: tuple[int, ...] = (24, 40, 56, 56)

    def with_overrides(self, overrides: Overrides) -> Self:
        return replace(super().with_overrides(overrides), twin_count=overrides.limit_images(self.twin_count))

    def count_work(self, sample_count: int) -> dict[Stage, int]:
        return {Stage.TRAIN_ADAPTER: self.epochs * self.steps}

    def adapt_classifier(self, start: Classifier, context: LearnerContext) -> LearnerOutput:
        return LearnerOutput(self.train_classifier(start, context))

    def train_classifier(self, start: Classifier, context: LearnerContext) -> Classifier:
        """Return a copy of `start` with a trained adapter."""
        images = context.content.load_images(context.sample_count, context.progress)
        style = MixedStyle(context.style, apply_random=create_random_style().apply_style)
        twins = TwinSet.create(images, style, self.twin_count, VIEW_SIZE)
        adapter = InputAdapter(self.adapter_widths).to(start.mean.device)
        train_adapter(adapter, twins, self.epochs * self.steps, context.progress)
        classifier = copy.deepcopy(start)
        classifier.spec = replace(start.spec, adapter_widths=self.adapter_widths)
        classifier.adapter = adapter.requires_grad_(False).eval()
        return classifier


def create_parameter_groups(adapter: InputAdapter, scale: float) -> list[dict[str, Any]]:
    """Return `MuonAdam` groups for the U-Net, whose "scale" is `scale` times the peak rate of `train_adapter`."""
    weights = list(adapter.unet.parameters())
    kernels = [weight for weight in weights if weight.ndim == 4 and weight is not adapter.unet.head.weight]
    other_weights = [weight for weight in weights if all(weight is not kernel for kernel in kernels)]
    return [
        {"params": kernels, "scale": scale * MUON_LEARNING_RATE, "muon": True},
        {"params": other_weights, "scale": scale * ADAM_LEARNING_RATE},
    ]


def train_adapter(adapter: InputAdapter, twins: TwinSet, steps: int, progress: Progress) -> None:
    """Train `adapter` in place to map the styled `twins` to their originals."""
    progress.report_units(Stage.TRAIN_ADAPTER, 0, steps)
    pairs = torch.cat([twins.originals, twins.styled], 1)
    # A real image's border pixels are blurred with a scene that it does not show, and so are a crop's.
    _fit_equalizer(adapter.equalizer, crop_randomly(pairs, 7 * pairs.shape[-1] // 8), min(steps, MAX_EQUALIZER_STEPS))
    with torch.no_grad():
        equalized = torch.cat([adapter.equalizer(to_signed(batch)) for batch in twins.styled.split(BATCH_SIZE)])
    views = torch.cat([to_signed(pairs), equalized], 1)
    optimizer = MuonAdam(create_parameter_groups(adapter, 1.0), betas=(0.9, 0.99), fused=True)
    for step in progress.track_range(Stage.TRAIN_ADAPTER, steps):
        indices = torch.randint(len(views), (BATCH_SIZE,)).tolist()
        crops = torch.cat([crop_randomly(views[index, None], min(CROP_SIZE, views.shape[-1])) for index in indices])
        originals, styled, equalized = crops.chunk(3, 1)
        set_learning_rate(optimizer, 1.0, step, steps)
        loss = _compute_pixel_loss(adapter.unet(styled, equalized), originals)
        progress.report_loss(Stage.TRAIN_ADAPTER, run_step(optimizer, loss))
    optimizer.zero_grad()


def _compute_pixel_loss(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the root mean square error of the pixels and of their gradients."""
    errors = actual - expected
    terms = (errors, GRADIENT_WEIGHT * errors.diff(dim=2), GRADIENT_WEIGHT * errors.diff(dim=3))
    return torch.stack([(term.square().mean((1, 2, 3)) + 4e-5).sqrt() for term in terms]).mean()


def _fit_equalizer(module: Equalizer, pairs: Tensor, steps: int) -> None:
    """Fit `module` to `pairs`, N×6×H×W bytes that hold each original and then its twin."""
    size = pairs.shape[-1]
    expected, styled = (equalizer.to_spectrum(to_signed(images)) for images in pairs.chunk(2, 1))
    descriptors = equalizer.describe_spectrum(styled)
    expected_colors = expected[:, :, 0, 0] / size
    expected[:, :, 0, 0] = 0
    styled[:, :, 0, 0] = 0
    module.response.copy_(_solve_wiener_filter(expected, styled))

    # The squared error is a quadratic form of the gains, so no step needs an image.
    masks = equalizer.build_band_masks(size, pairs.device)
    frequencies = torch.arange(size, device=pairs.device) / size
    weights = (1 + (2 * GRADIENT_WEIGHT) ** 2 * (frequencies[:, None] ** 2 + frequencies**2)).flatten() / size**2
    filtered = module.apply_response(styled).flatten(2)
    quadratic = torch.einsum("ncf,abf->ncab", filtered.square(), masks[:, None] * masks * weights)
    linear = 2 * (filtered * expected.flatten(2)) @ (masks * weights).T
    constant = expected.flatten(2).square() @ weights
    optimizer = torch.optim.AdamW(module.parameters(), weight_decay=0.05, fused=True)
    for step in range(steps):
        gains, colors = module.predict_correction(descriptors + 0.03 * torch.randn_like(descriptors))
        errors = (((quadratic * gains[:, :, None]).sum(3) - linear) * gains).sum(2) + constant
        errors = errors + (colors - expected_colors).square()
        set_learning_rate(optimizer, 2 * ADAM_LEARNING_RATE, step, steps)
        run_step(optimizer, (errors.sum(1).clamp(min=0) + 1e-4).sqrt().mean())
    optimizer.zero_grad()
    module.requires_grad_(False)


def _solve_wiener_filter(expected: Tensor, styled: Tensor) -> Tensor:
    """Return the least-squares color matrix from `styled` to `expected` spectra at each stored frequency."""
    # Each image weighs about equally, whatever its contrast.
    scales = (expected[:, :1].square().mean((2, 3), keepdim=True) + 0.01).rsqrt()
    outputs, inputs = ((scales * spectrum).permute(2, 3, 1, 0).contiguous() for spectrum in (expected, styled))
    resampling = equalizer.build_resampling_matrix(equalizer.RESPONSE_SIZE, styled.shape[-1], styled.device)
    cross_covariance, covariance = (
        torch.einsum("au,uvcd,bv->abcd", resampling, spectrum @ inputs.mT, resampling) for spectrum in (outputs, inputs)
    )
    # The ridge pulls the filter towards the identity where the twins have no energy.
    ridge = 1e-3 * covariance.diagonal(dim1=2, dim2=3).mean(2) + 1e-6 * len(styled)
    ridge = ridge[..., None, None] * torch.eye(3, device=styled.device)
    response = torch.linalg.solve(covariance + ridge, cross_covariance + ridge, left=False)
    response[0, 0] = response[0, 1]  # larger images interpolate towards this element
    return response.permute(2, 3, 0, 1)
