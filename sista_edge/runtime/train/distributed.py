"""Data-parallel training under torchrun. In a single process, every collective is a no-op."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sista_edge.errors import SistaError, UsageError
from sista_edge.options import Device, DeviceType
from sista_edge.runtime.system.torch_config import is_cuda, to_torch_device

PROCESS_GROUP_TIMEOUT = timedelta(hours=6)  # the other ranks block while rank 0 evaluates and exports


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @classmethod
    @contextmanager
    def from_environment(cls, device: Device) -> Iterator[Self]:
        """Join torchrun's process group, if there is one. On CUDA, each process uses GPU `$LOCAL_RANK`."""
        if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE") == "1":
            yield cls(to_torch_device(device))
            return
        if not dist.is_available():
            raise SistaError("This build of PyTorch has no torch.distributed. Run train without torchrun.")
        if device.index is not None:
            raise UsageError(f"torchrun assigns one GPU to each process. Use `device='cuda'`, not {device}.")
        local_device = to_torch_device(device)
        if is_cuda(local_device):
            local_device = to_torch_device(Device(DeviceType.CUDA, int(os.environ["LOCAL_RANK"])))
            torch.cuda.set_device(local_device)
        with ExitStack() as stack:
            if not dist.is_initialized():
                dist.init_process_group("nccl" if is_cuda(local_device) else "gloo", timeout=PROCESS_GROUP_TIMEOUT)
                stack.callback(dist.destroy_process_group)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Grad strides")  # of 1×1 kernels, whose strides do not affect the layout
            yield cls(local_device, dist.get_rank(), dist.get_world_size())

    @property
    def is_main_process(self) -> bool:
        """Only rank 0 reads checkpoints and writes files, so the machines need no shared file system."""
        return self.rank == 0

    def wrap_network(self, network: nn.Module) -> nn.Module:
        """After a forward pass through the result, the next gradients of `network` are all-reduced."""
        return network if self.world_size == 1 else nn.parallel.DistributedDataParallel(network)

    def average_tensor(self, value: Tensor) -> Tensor:
        """Return the mean of `value` over all ranks."""
        if self.world_size > 1:
            value = value / self.world_size
            dist.all_reduce(value)
        return value

    def gather_objects[Value](self, value: Value) -> list[Value]:
        """Return the `value` of each rank, in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast_object[Value](self, value: Value | None) -> Value:
        """Return the `value` of rank 0. The other ranks pass None."""
        values: list[Any] = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise on all ranks if the block fails on one, so that none blocks in the next collective."""
        try:
            yield
        except (SistaError, OSError) as error:
            self.gather_objects(str(error))
            raise
        for rank, message in enumerate(self.gather_objects("")):
            if message:
                raise SistaError(f"The process with rank {rank} failed: {message}")
