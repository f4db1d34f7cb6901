"""Conversion between a graph that always runs both networks of a gated classifier, and one that skips an unused one.

Quantization and its verification work on the flat form. Every stored graph has the conditional form.
"""

from collections.abc import Iterable, Mapping, MutableSequence, Sequence
from typing import Any

import onnx
from onnx import helper

ROUTER_PRODUCT_PREFIX = "/router/Mul"  # `graph_passes` names each node after its module


def add_branches(graph: onnx.GraphProto) -> None:
    """Move each product of the router, with all that it alone needs, into an If on whether a weight is positive."""
    products = [node for node in graph.node if node.name.startswith(ROUTER_PRODUCT_PREFIX)]
    if not products:
        return
    dependencies = {output: list(node.input) for node in graph.node for output in node.output}
    first_names, second_names = (_find_upstream(product.input[1:], dependencies) for product in products)
    dependencies |= {product.output[0]: product.input[:1] for product in products}
    shared_names = _find_upstream([graph.output[0].name], dependencies) | (first_names & second_names)
    class_count = graph.output[0].type.tensor_type.shape.dim[1].dim_value
    branch_names = {
        product.name: names - shared_names for product, names in zip(products, (first_names, second_names), strict=True)
    }
    moved_names = set().union(*branch_names.values())
    nodes = []
    for node in graph.node:
        if node.name in branch_names:
            nodes += _create_conditional(graph, node, branch_names[node.name], class_count)
        elif moved_names.isdisjoint(node.output):
            nodes.append(node)
    _replace_items(graph.node, nodes)
    _replace_items(graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in moved_names])
    graph.ClearField("value_info")


def _find_upstream(names: Iterable[str], dependencies: Mapping[str, Sequence[str]]) -> set[str]:
    """Return `names`, and every value that they are computed from."""
    visited = set()
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in visited:
            visited.add(name)
            pending += dependencies.get(name, ())
    return visited


def _create_conditional(
    graph: onnx.GraphProto, product: onnx.NodeProto, names: set[str], class_count: int
) -> list[onnx.NodeProto]:
    """Return nodes that compute the output of `product`, and the values `names` only if it can be nonzero."""
    weights = product.input[0]
    prefix = f"{product.name}/If"

    def create_branch(name: str, nodes: list[onnx.NodeProto], initializers: list[onnx.TensorProto]) -> onnx.GraphProto:
        output = helper.make_tensor_value_info(f"{prefix}/{name}", onnx.TensorProto.FLOAT, ("batch", class_count))
        return helper.make_graph(nodes, output.name, [], [output], initializers)

    nodes = [node for node in graph.node if not names.isdisjoint(node.output)]
    nodes.append(helper.make_node("Mul", product.input, [f"{prefix}/then"], product.name))
    # ONNX Runtime optimizes only the weights that are in the same graph as their node.
    then_branch = create_branch("then", nodes, [tensor for tensor in graph.initializer if tensor.name in names])
    shape = helper.make_tensor(f"{prefix}/shape", onnx.TensorProto.INT64, [2], [1, class_count])
    else_branch = create_branch(
        "else", [helper.make_node("Expand", [weights, shape.name], [f"{prefix}/else"])], [shape]
    )
    return [
        helper.make_node("ReduceMax", [weights], [f"{prefix}/max"], f"{prefix}/ReduceMax", keepdims=0),
        helper.make_node("Cast", [f"{prefix}/max"], [f"{prefix}/is_used"], f"{prefix}/Cast", to=onnx.TensorProto.BOOL),
        helper.make_node(
            "If", [f"{prefix}/is_used"], product.output, prefix, then_branch=then_branch, else_branch=else_branch
        ),
    ]


def load_flat_model(graph: bytes) -> onnx.ModelProto:
    """Parse `graph`, and undo `add_branches`."""
    model = onnx.load_from_string(graph)
    nodes = []
    for node in model.graph.node:
        if not node.name.startswith(ROUTER_PRODUCT_PREFIX) or "/If" not in node.name:
            nodes.append(node)
        elif node.op_type == "If":
            branch = helper.get_node_attr_value(node, "then_branch")
            branch.node[-1].output[0] = node.output[0]
            nodes += branch.node
            model.graph.initializer.extend(branch.initializer)
    _replace_items(model.graph.node, nodes)
    return model


def _replace_items(field: MutableSequence[Any], items: list[Any]) -> None:
    """Protobuf keeps a removed message alive while it is referenced, so `items` may come from `field`."""
    del field[:]
    field.extend(items)
