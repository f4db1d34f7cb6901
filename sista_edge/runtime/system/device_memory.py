"""The available memory of a device, and the memory that a network requires."""

import torch
from torch import Tensor, nn

from sista_edge.runtime.system import host_memory
from sista_edge.runtime.system.torch_config import is_cuda

ACTIVATION_FRACTION = 0.5  # of available memory; the rest is for gradients, optimizers and workspaces
MAX_HOST_ACTIVATION_BYTES = 1_500_000_000  # other programs share host memory, and more is no faster on a CPU


def _uses_host_memory(device: torch.device) -> bool:
    """Whether `device` uses host memory, as a CPU and a Jetson's GPU do."""
    return not is_cuda(device) or bool(torch.cuda.get_device_properties(device).is_integrated)


def get_available_bytes(device: torch.device) -> int:
    if not is_cuda(device):
        return min(host_memory.get_free_bytes(), host_memory.get_address_space_headroom())
    # On a Jetson, CUDA counts the file cache as used.
    free_bytes = host_memory.get_free_bytes() if _uses_host_memory(device) else torch.cuda.mem_get_info(device)[0]
    return free_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def get_activation_budget(device: torch.device) -> int:
    budget = int(ACTIVATION_FRACTION * get_available_bytes(device))
    return min(budget, MAX_HOST_ACTIVATION_BYTES) if _uses_host_memory(device) else budget


def count_weight_bytes(network: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in network.state_dict().values())


def measure_saved_bytes(network: nn.Module, inputs: Tensor) -> int:
    """Return the size of the activations that autograd saves in a forward pass on `inputs`."""
    saved: dict[int, Tensor] = {}  # the references prevent the reuse of an address

    def save_tensor(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    trainable = {name: weight.detach().requires_grad_() for name, weight in network.named_parameters()}
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(save_tensor, lambda _: inputs):
        torch.func.functional_call(network, trainable, inputs)
    weight_addresses = {tensor.untyped_storage().data_ptr() for tensor in network.state_dict().values()}
    return sum(saved[address].untyped_storage().nbytes() for address in saved.keys() - weight_addresses)
