"""Muon (Jordan et al., 2024) for convolution kernels, in one optimizer with Adam for the other parameters."""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class MuonAdam(torch.optim.Adam):
    """Adam, except that parameter groups with `"muon": True` take orthogonalized momentum steps.

    `torch.optim.Muon` accepts only matrices and computes in bfloat16, which most CPUs emulate.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"] if group.get("muon") else ():
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
                direction = torch.lerp(weight.grad, state["momentum"], MOMENTUM)
                weight.add_(_orthogonalize_matrix(direction.flatten(1)).view(weight.shape), alpha=-group["lr"])
                weight.grad = None  # Adam skips a parameter without a gradient
        return super().step(closure)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` close to 1."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrix / (matrix.norm() + 1e-9)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
