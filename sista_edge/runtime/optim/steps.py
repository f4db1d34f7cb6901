"""Optimizer steps, the learning rate schedule and parameter statistics."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def group_parameters_by_layer(network: nn.Module) -> list[list[nn.Parameter]]:
    """Return the direct parameters of each module of `network` that has any."""
    groups = (list(module.parameters(recurse=False)) for module in network.modules())
    return [group for group in groups if group]


def compute_weight_scale(network: nn.Module) -> float:
    """Return the median RMS of all matrices and kernels. It varies tenfold with the training recipe."""
    rms_values = [weight.detach().square().mean().sqrt() for weight in network.parameters() if weight.ndim > 1]
    return float(torch.stack(rms_values).median())


def set_learning_rate(optimizer: Optimizer, peak_learning_rate: float, step: int, step_count: int) -> None:
    """Warm up linearly over the first 10% of `step_count`, then decay linearly to 0.

    The learning rate of a parameter group is multiplied by its "scale" entry, if it has one.
    """
    fraction = (step + 0.5) / step_count
    for group in optimizer.param_groups:
        group["lr"] = peak_learning_rate * group.get("scale", 1) * min(fraction / 0.1, (1 - fraction) / 0.9)


def run_step(optimizer: Optimizer, loss: Tensor) -> Tensor:
    """Take one step on `loss` and return it detached. Only the parameters of `optimizer` get gradients."""
    return run_accumulated_step(optimizer, [loss])


def run_accumulated_step(optimizer: Optimizer, losses: Iterable[Tensor]) -> Tensor:
    """Take one step on the sum of `losses`, and return that sum detached.

    If `losses` is lazy, only one loss holds its activations at a time.
    """
    optimizer.zero_grad()
    parameters = [tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad]
    detached_losses = []
    for loss in losses:
        loss.backward(inputs=parameters)
        detached_losses.append(loss.detach())
    optimizer.step()
    return torch.stack(detached_losses).sum()


def is_finite(network: nn.Module) -> bool:
    """Whether the state dict of `network` has no NaN or infinity."""
    return all(bool(tensor.isfinite().all()) for tensor in network.state_dict().values())
