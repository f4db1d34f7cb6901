"""The cost of any classifier, and the intermediate outputs that determine the rest of its forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sista_edge.runtime.models.classifier import Classifier

# Memory traffic for one output value, in multiply-accumulates. It dominates in depthwise networks.
ACTIVATION_COST = 100


class CutPoint(NamedTuple):
    """A module whose output is the only tensor that later layers receive from the input."""

    module_name: str
    depth: float  # the fraction of the forward cost up to this output
    upstream_names: tuple[str, ...]  # the modules that have run by then


class NetworkProfile(NamedTuple):
    cost: float  # of one image's forward pass, in multiply-accumulates
    cut_points: tuple[CutPoint, ...]  # in execution order

    def find_cut_point(self, depth: float) -> CutPoint:
        return min(self.cut_points, key=lambda cut_point: abs(cut_point.depth - depth))


def profile_classifier(classifier: Classifier) -> NetworkProfile:
    """Trace one forward pass. `classifier` must be frozen: its graph then has only input-dependent nodes."""
    calls: list[tuple[str, Any, int]] = []  # the module name, its feature map's autograd node, the cumulative cost
    total_cost = 0

    def record_call(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        nonlocal total_cost
        if isinstance(module, nn.Conv2d | nn.Linear):
            total_cost += output.numel() * (module.weight[0].numel() + ACTIVATION_COST)
        is_feature_map = isinstance(output, Tensor) and output.ndim > 2 and output.shape[2] > 1  # or tokens
        calls.append((name, output.grad_fn if is_feature_map else None, total_cost))

    size = classifier.spec.preprocessing.size
    with ExitStack() as stack, torch.enable_grad():
        for name, module in classifier.network.named_modules():
            stack.enter_context(module.register_forward_hook(partial(record_call, name)))
        feature_maps = classifier.network.forward_features(classifier.mean.new_zeros(1, 3, size, size).requires_grad_())
        backbone_call_count = len(calls)  # `Classifier` may run the head twice, so it has no cut point
        logits = classifier.network.forward_head(feature_maps)

    cut_nodes = set(_find_cut_nodes(logits.grad_fn))
    names = [name for name, _, _ in calls]
    # Of the modules with equal cumulative cost, such as a convolution and its activation, the last is kept.
    cut_points = {
        cost: CutPoint(name, cost / total_cost, tuple(names[: index + 1]))
        for index, (name, node, cost) in enumerate(calls[:backbone_call_count])
        if node in cut_nodes and cost and names.count(name) == 1
    }
    return NetworkProfile(total_cost, tuple(cut_points.values()))


def _find_cut_nodes(output_node: Any) -> Iterator[Any]:
    """Yield the autograd nodes that lie on every path from the input to `output_node`."""
    predecessors = {}
    pending = [output_node]
    while pending:
        node = pending.pop()
        if node not in predecessors:
            predecessors[node] = [parent for parent, _ in node.next_functions if parent is not None]
            pending += predecessors[node]
    frontier = {output_node}
    for node in reversed(list(TopologicalSorter(predecessors).static_order())):
        if frontier == {node}:
            yield node
        frontier.discard(node)
        frontier.update(predecessors[node])


@contextmanager
def capture_outputs(classifier: Classifier, module_names: Sequence[str]) -> Iterator[list[Tensor]]:
    """Append each named module's float32 output to the yielded list, in execution order."""
    outputs: list[Tensor] = []

    def store_output(module: nn.Module, inputs: Any, output: Tensor) -> None:
        outputs.append(output.to(torch.float32, copy=True))  # the next layer may work in place

    with ExitStack() as stack:
        for name in module_names:
            stack.enter_context(classifier.network.get_submodule(name).register_forward_hook(store_output))
        yield outputs


def compute_feature_similarities(actual: Tensor, expected: Tensor) -> Tensor:
    """Return each image's mean cosine similarity over positions, about the channel means of `expected`.

    The features are those of square images: N×C×H×W, N×H×W×C or N×T×C.
    """
    if actual.ndim == 4 and actual.shape[2] == actual.shape[3]:
        actual = actual.movedim(1, -1)
        expected = expected.movedim(1, -1)
    mean = expected.flatten(0, -2).mean(0)
    return F.cosine_similarity(actual - mean, expected - mean, dim=-1).flatten(1).mean(1)


def choose_crop_size(classifier: Classifier, max_size: int) -> int:
    """Return `max_size` if the classifier's input is larger and it accepts that size, else its input size."""
    size = classifier.spec.preprocessing.size
    if size <= max_size:
        return size
    try:
        with torch.no_grad():
            classifier.network(classifier.mean.new_zeros(1, 3, max_size, max_size))
    except (AssertionError, RuntimeError, ValueError):  # position embeddings and dense heads fix the size
        return size
    return max_size
