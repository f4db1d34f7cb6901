"""The passes from a traced graph to a serialized ONNX model.

They replace onnxscript's default optimizer. That one is slower, removes the addition of an epsilon of
1e-8, and folds batch normalization into Gemm, whose weights would then differ from stored int8 graphs.
"""

import ast
import re
from collections import Counter
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules
from torch import Tensor

from sista_edge.export.branches import add_branches

IR_VERSION = 8  # the lowest that has opset 18
SCOPES_KEY = "pkg.torch.onnx.name_scopes"
# Indexing such as `x[:, :, None, None]` traces as a chain of these operators, and `reshape` as another.
SHAPE_RULES = (rules.collapse_slice_rule, rules.unsqueeze_unsqueeze_rule, rules.materialize_reshape_shape_rule)


def simplify_graph(model: ir.Model) -> None:
    """Inline functions, fold constants, and remove duplicate and unused nodes, and unused inputs."""
    passes.InlinePass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    rewriter.rewrite(model, SHAPE_RULES)
    optimizer.fold_constants(model)  # removes the Identity nodes that the rules leave
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    for value in [value for value in model.graph.inputs if not value.uses()]:
        model.graph.inputs.remove(value)


def embed_weights(model: ir.Model, weights: Mapping[str, Tensor]) -> None:
    """Convert the inputs that `weights` names to initializers, and fold the nodes that become constant."""
    for value in list(model.graph.inputs):
        if value.name is not None and value.name in weights:
            assert value.dtype is not None
            array = weights[value.name].numpy(force=True).astype(value.dtype.numpy(), order="C", copy=False)
            model.graph.inputs.remove(value)
            value.const_value = ir.tensor(array)
            model.graph.register_initializer(value)
    optimizer.fold_constants(model)
    for node in list(model.graph):
        if node.op_type == "BatchNormalization":
            _fold_batch_norm(model.graph, node)
    passes.RemoveUnusedNodesPass()(model)


def _fold_batch_norm(graph: ir.Graph, norm: ir.Node) -> None:
    """Merge `norm` into the Conv that produces its input, if nothing else uses that input."""
    source = norm.inputs[0]
    conv = source.producer() if source else None
    if source is None or conv is None or conv.op_type != "Conv" or len(source.uses()) > 1:
        return
    parameters = [value for value in (*norm.inputs[1:], *conv.inputs[1:]) if value is not None]
    tensors = [value.const_value.numpy() for value in parameters if value.const_value is not None]
    if len(tensors) < len(parameters):
        return
    gain, offset, mean, variance, weight, *bias = (tensor.astype(np.float32, copy=False) for tensor in tensors)
    scale = gain / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    folded = (weight * scale.reshape(-1, *[1] * (weight.ndim - 1)), ((bias[0] if bias else 0) - mean) * scale + offset)
    conv.resize_inputs(3)
    for index, array in enumerate(folded, start=1):
        tensor = ir.tensor(array.astype(tensors[-1].dtype, copy=False))
        value = ir.val(f"{source.name}/folded_{index}", const_value=tensor)
        graph.register_initializer(value)
        conv.replace_input_with(index, value)
    norm.outputs[0].replace_all_uses_with(source, replace_graph_outputs=True)


def serialize_model(model: ir.Model, metadata: Mapping[str, str]) -> bytes:
    """Return `model` with stable names, and with `metadata` instead of the exporter's annotations.

    Those annotations hold stack traces, with the paths and source lines of this machine.
    """
    _assign_names(model.graph)
    passes.ClearMetadataAndDocStringPass()(model)
    model.ir_version = IR_VERSION
    model.metadata_props.clear()
    model.metadata_props.update(metadata)
    proto = ir.to_proto(model)
    proto.graph.ClearField("value_info")
    interface = [*proto.graph.input, *proto.graph.output]
    for message in (proto.graph, *proto.graph.initializer, *interface):
        message.ClearField("metadata_props")
    for value in interface:
        for dimension in value.type.tensor_type.shape.dim[:1]:
            if dimension.dim_param:
                dimension.dim_param = "batch"
    add_branches(proto.graph)
    return proto.SerializeToString()


def _assign_names(graph: ir.Graph) -> None:
    """Name each node after its module and operator, such as `/network/layer1/layer1.0/conv1/Conv`.

    Int8 verification pairs the nodes of a stored graph with those of a new export by name. The names
    therefore do not depend on the PyTorch version, and equal those that the TorchScript exporter wrote.
    """
    name_counts: Counter[str] = Counter()
    renamed_initializers: set[ir.Value] = set()
    for node in graph:
        module_paths = ast.literal_eval(node.metadata_props.get(SCOPES_KEY, "[]"))[1:-1]
        scopes = [re.sub(r".*\.(?=\D)", "", path) for path in module_paths]
        name = "/".join(["", *scopes, node.op_type])
        node.name = f"{name}_{name_counts[name]}" if name_counts[name] else name
        name_counts[name] += 1
        for index, value in enumerate(node.inputs):
            if value is not None and value.is_initializer() and value not in renamed_initializers:
                value.name = f"{node.name}_input_{index}"
                renamed_initializers.add(value)
        for index, value in enumerate(node.outputs):
            if not value.is_graph_output():
                value.name = f"{node.name}_output_{index}"
