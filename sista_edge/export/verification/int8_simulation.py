"""A classifier's float graph with the weights and activation scales of its int8 graph inserted.

Networks differ widely in how much they amplify rounding, so no fixed limit on the logits separates valid
int8 graphs from invalid ones. The simulation measures each tensor's quantization error, and the logit error
that rounding alone explains.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from sista_edge.export.branches import load_flat_model
from sista_edge.runtime.data.decoding import Pixels
from sista_edge.runtime.infer.onnx_runner import OnnxSession
from sista_edge.runtime.infer.runner import Logits

PREFIX = "int8/"  # of the names that the simulation adds
MIN_NORM = 1e-3  # a tensor of zeros has no relative error
# A calibrated range covers all representative images, so it is wider than the range of one batch.
IDEAL_ERROR_FACTOR = 3


def simulate_int8(float_graph: bytes, int8_graph: bytes, batches: Iterable[Pixels]) -> tuple[Logits, float]:
    """Return the logits with activations rounded but not clipped, and the largest relative error of a tensor.

    An activation's error includes clipping, and excludes what a well-calibrated range would cause.
    """
    model = load_flat_model(float_graph)
    editor = _GraphEditor(model.graph, load_flat_model(int8_graph).graph)
    editor.insert_tensors()
    session = OnnxSession(model.SerializeToString(), "The int8 graph", optimize=False)
    sums_of_squares: dict[str, float] = defaultdict(float)
    logits = []
    for pixels in batches:
        outputs = session.run_all(images=np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32))
        logits.append(outputs.pop("logits"))
        for name, value in outputs.items():
            sums_of_squares[name] += float(value)
    errors = [0.0]
    for names in editor.statistics_names:
        norm, error, ideal_error = (sums_of_squares[name] ** 0.5 for name in names)
        errors.append((error - IDEAL_ERROR_FACTOR * ideal_error) / max(norm, MIN_NORM))
    return np.concatenate(logits), float(np.max(errors))  # unlike max, np.max propagates NaN


class _GraphEditor:
    """Edits `graph` in place. A node has the same name in both graphs, but its inputs need not."""

    def __init__(self, graph: onnx.GraphProto, int8_graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.int8_nodes = {node.name: node for node in int8_graph.node}
        self.producers = {output: node for node in int8_graph.node for output in node.output}
        self.initializers = {tensor.name: tensor for tensor in int8_graph.initializer}
        self.float_shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
        self.copied_initializers: dict[str, onnx.TensorProto] = {}
        self.nodes: list[onnx.NodeProto] = []
        # For each tensor, the outputs with the sums of squares of its value, error and ideal error.
        self.statistics_names: list[list[str]] = []

    def insert_tensors(self) -> None:
        replacements: dict[tuple[str, str], str] = {}
        for node in self.graph.node:
            int8_inputs = self.int8_nodes[node.name].input if node.name in self.int8_nodes else ()
            for index, names in enumerate(zip(node.input, int8_inputs, strict=False)):
                if names not in replacements:
                    replacements[names] = self._insert_tensor(*names)
                node.input[index] = replacements[names]
            self.nodes.append(node)
        initializers = [*self.graph.initializer, *self.copied_initializers.values()]
        self.graph.CopyFrom(helper.make_graph(self.nodes, "int8", self.graph.input, self.graph.output, initializers))

    def _insert_tensor(self, float_name: str, int8_name: str) -> str:
        """Return the name that replaces `float_name`, which is itself for an unquantized activation."""
        producer = self.producers.get(int8_name)
        dequantize = producer if producer and producer.op_type == "DequantizeLinear" else None
        source_name = dequantize.input[0] if dequantize else int8_name
        initializer = self.initializers.get(source_name)
        if initializer is None and dequantize:
            return self._insert_activation(float_name, self.producers[source_name], dequantize)
        # An earlier exporter ordered the inputs of some nodes differently, such as the Add of a bias.
        if initializer is None or self.float_shapes.get(float_name) != initializer.dims:
            return float_name
        if dequantize is None and initializer.data_type != onnx.TensorProto.FLOAT:
            return float_name
        stored_weight = self._copy_initializer(source_name)
        weight = self._copy_node(dequantize, stored_weight) if dequantize else stored_weight
        self._add_statistics(float_name, actual=weight, ideal=float_name)
        return weight

    def _insert_activation(self, float_name: str, quantize: onnx.NodeProto, dequantize: onnx.NodeProto) -> str:
        actual = self._copy_node(dequantize, self._copy_node(quantize, float_name))
        dynamic_outputs = [f"{actual}/dynamic/{name}" for name in ("values", "scale", "zero_point")]
        self.nodes.append(helper.make_node("DynamicQuantizeLinear", [float_name], dynamic_outputs))
        self._add_statistics(float_name, actual, ideal=self._add_node("DequantizeLinear", dynamic_outputs))

        scale = self._copy_initializer(quantize.input[1])
        levels = self._add_node("Round", [self._add_node("Div", [float_name, scale])])
        return self._add_node("Mul", [levels, scale])

    def _add_statistics(self, float_name: str, actual: str, ideal: str) -> None:
        errors = [self._add_node("Sub", [name, float_name]) for name in (actual, ideal)]
        names = [self._add_node("ReduceSumSquare", [name], keepdims=0) for name in (float_name, *errors)]
        self.graph.output.extend(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ()) for name in names)
        self.statistics_names.append(names)

    def _copy_node(self, node: onnx.NodeProto, source: str) -> str:
        """Apply a Q or DQ `node` of the int8 graph to `source`."""
        parameters = [self._copy_initializer(name) for name in node.input[1:]]
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        return self._add_node(node.op_type, [source, *parameters], **attributes)

    def _copy_initializer(self, name: str) -> str:
        tensor = copy.deepcopy(self.initializers[name])
        tensor.name = PREFIX + name
        self.copied_initializers[name] = tensor
        return tensor.name

    def _add_node(self, op_type: str, inputs: Sequence[str], **attributes: Any) -> str:
        output = f"{PREFIX}{op_type}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output
