"""Locating a network's state dict in checkpoint entries, and loading it into a module."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sista_edge.errors import SistaError
from sista_edge.runtime.importers.checkpoint import Entries

type StateDict = dict[str, Tensor]

EMA_PREFIX = re.compile(r"(?<![a-z])ema", re.IGNORECASE)


class ArchitectureMismatchError(SistaError):
    """A state dict does not match an architecture. The caller adds the file name to the message."""


def find_prefixes(entries: Entries, anchor_key: str) -> list[str]:
    """Return each prefix, such as `state_dict.module.`, under which `anchor_key` is a tensor."""
    return [key.removesuffix(anchor_key) for key in filter_tensors(entries) if f".{key}".endswith(f".{anchor_key}")]


def _select_entries(entries: Entries, prefix: str) -> Entries:
    """Return the `entries` under `prefix`, with `prefix` removed from their keys."""
    return {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}


def filter_tensors(entries: Entries) -> StateDict:
    return {key: value for key, value in entries.items() if isinstance(value, Tensor)}


def select_network(entries: Entries, prefixes: Sequence[str]) -> Entries:
    """Return the `entries` under the first of `prefixes` with EMA weights, or the first of all if none has them.

    Raise `SistaError` if two prefixes of equal precedence have different weights.
    """
    prefix, *other_prefixes = list(filter(EMA_PREFIX.search, prefixes)) or prefixes
    state = filter_tensors(_select_entries(entries, prefix))
    for other_prefix in other_prefixes:
        other_state = filter_tensors(_select_entries(entries, other_prefix))
        if not all(torch.equal(state[key], other_state[key]) for key in state.keys() & other_state.keys()):
            raise SistaError(
                f"The checkpoint has two matching networks with different weights, '{prefix[:-1]}' and "
                f"'{other_prefix[:-1]}'. Save one of them in a separate file."
            )
    return _select_entries(entries, prefix)


def convert_state_dict(state: StateDict, expected_state: StateDict) -> StateDict:
    """Return a contiguous copy of `state` with the shapes and dtypes of `expected_state`.

    Only singleton dimensions may differ. Raise `ArchitectureMismatchError` for any other difference, or a NaN or inf.
    """
    converted_state = {}
    for key, expected in expected_state.items():
        if key.endswith("num_batches_tracked"):  # absent from old checkpoints, and unused in eval mode
            converted_state[key] = torch.zeros((), dtype=torch.long)
            continue
        if key not in state:
            raise ArchitectureMismatchError(f"missing tensor {key}")
        actual = state[key]
        if actual.squeeze().shape != expected.squeeze().shape:
            raise ArchitectureMismatchError(f"{key} has shape {list(actual.shape)}, expected {list(expected.shape)}")
        tensor = actual.to(expected.dtype).reshape(expected.shape)
        if not tensor.isfinite().all():
            raise ArchitectureMismatchError(f"{key} is not finite")
        converted_state[key] = tensor.clone(memory_format=torch.contiguous_format)
    if extra_keys := state.keys() - expected_state.keys():
        raise ArchitectureMismatchError(f"extra tensor {min(extra_keys)}")
    return converted_state


def assign_weights(network: nn.Module, state: StateDict) -> None:
    """Load `state` into `network`, which may be on the meta device, and freeze it in eval mode."""
    network.load_state_dict(convert_state_dict(state, network.state_dict()), assign=True)
    network.requires_grad_(False).eval()
