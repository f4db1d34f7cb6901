"""Error-compensated rounding of convolution weights to int8, after GPTQ (Frantar et al., 2023).

Rounding each weight to the nearest level causes most of the accuracy loss of a ResNet-50 in int8.
"""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sista_edge.runtime.models.classifier import Classifier

MAX_LEVEL = 64  # ONNX Runtime's reduced range is -64 to 64
PATCH_COUNT = 8192  # input patches sampled per layer, over all images
DAMPING = 0.05  # a fraction of the Hessian's mean diagonal, against overfitting the calibration images
BLOCK_SIZE = 128
BATCH_SIZE = 4


@torch.no_grad()
def with_rounded_weights(classifier: Classifier, pixels: Tensor) -> Classifier:
    """Return a copy with convolution weights on the int8 grid. Folding a batch norm only rescales it."""
    rounded = copy.deepcopy(classifier)
    patches: dict[nn.Conv2d, list[Tensor]] = {}

    def sample_patches(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        columns = F.unfold(inputs[0], layer.kernel_size, layer.dilation, layer.padding, layer.stride)
        indices = torch.randperm(columns.shape[2])[: math.ceil(PATCH_COUNT / len(pixels))]
        patches.setdefault(layer, []).append(columns[:, :, indices].mT.flatten(0, 1))

    hooks = [
        layer.register_forward_pre_hook(sample_patches)
        for layer in rounded.network.modules()
        if isinstance(layer, nn.Conv2d) and layer.groups == 1 and not isinstance(layer.padding, str)
    ]
    for batch in pixels.split(BATCH_SIZE):
        rounded.with_gate(None)(batch)
    for hook in hooks:
        hook.remove()
    while patches:
        layer, layer_patches = patches.popitem()
        weight = _round_weight(layer.weight.flatten(1), torch.cat(layer_patches))
        layer.weight.copy_(weight.view_as(layer.weight))
    return rounded


def _round_weight(weight: Tensor, inputs: Tensor) -> Tensor:
    """Round the O×I `weight` column by column, and compensate each error in the remaining columns.

    `inputs` is N×I, a sample of the layer's inputs.
    """
    hessian = inputs.T @ inputs / len(inputs)
    hessian.diagonal().add_(DAMPING * hessian.diagonal().mean() + 1e-12)
    compensation = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
    compensation = compensation / compensation.diagonal()[:, None]
    max_magnitudes = weight.abs().amax(1).clamp(min=1e-12)
    levels = (weight.T * (MAX_LEVEL / max_magnitudes)).contiguous()  # I×O
    # The largest weight of each channel defines its scale, so its level is fixed.
    fixed_levels = torch.where(weight.T.abs() == max_magnitudes, levels.round(), 0)
    lower_bounds = torch.where(fixed_levels != 0, fixed_levels, -MAX_LEVEL)
    upper_bounds = torch.where(fixed_levels != 0, fixed_levels, MAX_LEVEL)
    for start in range(0, len(levels), BLOCK_SIZE):
        end = min(start + BLOCK_SIZE, len(levels))
        errors = []
        for row in range(start, end):
            nearest = levels[row].round().clamp(lower_bounds[row], upper_bounds[row])
            errors.append(levels[row] - nearest)
            levels[row + 1 : end].addr_(compensation[row, row + 1 : end], errors[-1], alpha=-1)
            levels[row] = nearest
        levels[end:] -= compensation[start:end, end:].T @ torch.stack(errors)
    return (levels * (max_magnitudes / MAX_LEVEL)).T
