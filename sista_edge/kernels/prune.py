"""The public pruning operator. It validates its arguments and dispatches on their device."""

import torch
from torch import Tensor

from sista_edge.kernels.pruning import cpu
from sista_edge.kernels.pruning.launch import BufferAddresses, LaunchPlan
from sista_edge.kernels.pruning.reference import compute_threshold_rank


def prune(
    x: Tensor, percentile: float, fill: Tensor | None = None, gate: Tensor | None = None, *, consume: bool = False
) -> Tensor:
    """Replace the values below `percentile` in each channel of each image. Not differentiable.

    x: N×C×H×W, in float32, float16 or bfloat16.
    percentile: from 0 to 100.
    fill: the replacement values (rewind), with the shape, dtype and device of `x`. None means zeros.
    gate: N booleans. An image whose gate is False is unchanged. None means all True.
    consume: whether the result may overwrite `x`.
    """
    if x.dtype == torch.bfloat16:  # NumPy and the CUDA kernel lack it, and float32 represents it exactly
        return prune(x.float(), percentile, None if fill is None else fill.float(), gate, consume=True).to(x)
    _validate_arguments(x, percentile, fill, gate)
    if x.numel() == 0:
        return x.clone()
    layout = torch.contiguous_format if x.is_cuda or x.is_contiguous() else torch.channels_last
    rank = compute_threshold_rank(percentile, x.shape[2] * x.shape[3])
    fill = None if fill is None else fill.detach().contiguous(memory_format=layout)
    if x.is_cuda:
        return _prune_on_gpu(x, rank, fill, gate, consume)
    x = x.detach().contiguous(memory_format=layout) if consume else x.detach().clone(memory_format=layout)
    image_indices = range(len(x)) if gate is None else gate.nonzero()[:, 0].tolist()
    cpu.apply_thresholds(x, cpu.select_thresholds(x, rank, image_indices), fill, image_indices)
    return x


def _validate_arguments(x: Tensor, percentile: float, fill: Tensor | None, gate: Tensor | None) -> None:
    if x.ndim != 4 or x.dtype not in (torch.float32, torch.float16):
        raise ValueError(f"x must be N×C×H×W in float32, float16 or bfloat16, not {_describe_tensor(x)}")
    if not 0 <= percentile <= 100:
        raise ValueError(f"percentile must be from 0 to 100, not {percentile}")
    if fill is not None and (fill.shape, fill.dtype, fill.device) != (x.shape, x.dtype, x.device):
        raise ValueError(f"fill must match x, {_describe_tensor(x)}, not {_describe_tensor(fill)}")
    if gate is not None and (gate.shape, gate.dtype, gate.device) != ((len(x),), torch.bool, x.device):
        raise ValueError(f"gate must be ({len(x)},) torch.bool on {x.device}, not {_describe_tensor(gate)}")


def _describe_tensor(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"


def _prune_on_gpu(x: Tensor, rank: int, fill: Tensor | None, gate: Tensor | None, consume: bool) -> Tensor:
    from sista_edge.kernels.pruning import cuda  # cuda-bindings is optional

    can_overwrite = consume or not x.is_contiguous()  # in the second case, the next line copies `x`
    x = x.detach().contiguous()
    plan = LaunchPlan(x.shape, x.element_size(), rank)
    output = x if can_overwrite else torch.empty_like(x)
    # PyTorch's allocator reuses memory in stream order, so `workspace` and `gate` outlive the launches.
    workspace = x.new_empty(plan.workspace_bytes, dtype=torch.uint8)
    gate = None if gate is None else gate.int().contiguous()
    buffers = BufferAddresses.from_tensors(x, fill, gate, output, workspace)
    cuda.launch_kernels(plan, buffers, x.device.index, torch.cuda.current_stream(x.device).cuda_stream)
    return output
