"""The int8 classifier, as Q/DQ nodes in its graph. One calibration serves ONNX Runtime and TensorRT."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from sista_edge.errors import SistaError, get_first_line
from sista_edge.export.branches import add_branches, load_flat_model
from sista_edge.export.onnx_export import export_classifier_graph
from sista_edge.export.quantization.rounding import with_rounded_weights
from sista_edge.options import Precision
from sista_edge.runtime.infer.onnx_runner import PRECISION_KEY, load_onnxruntime
from sista_edge.runtime.models.classifier import Classifier

# The layers with integer kernels, and those between them that would otherwise require dequantization.
QUANTIZED_OPS = ("Conv", "Gemm", "MatMul", "Add", "Relu", "Clip", "MaxPool")
# `graph_passes` names each node after its module.
FLOAT_SCOPES = ("/downscaler/", "/adapter/", "/gate/", "/source/", "/router/", "/calibration/")
RANGE_BATCH_SIZE = 4  # a range is the mean of the extremes of each batch, which limits outliers


def quantize_classifier(classifier: Classifier, pixels: Tensor) -> bytes:
    """Return a graph calibrated on the N×3×size×size `pixels`. Activations are uint8, for speed on a CPU."""
    load_onnxruntime()
    from onnxruntime import quantization

    model = load_flat_model(export_classifier_graph(with_rounded_weights(classifier, pixels)))
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    feeds = ({"images": batch.cpu().float().contiguous().numpy()} for batch in pixels.split(RANGE_BATCH_SIZE))
    # The quantizer logs warnings to the root logger, which prints them if it has no handler.
    null_handler = logging.NullHandler()
    logging.root.addHandler(null_handler)
    with tempfile.TemporaryDirectory() as directory:
        float_path = Path(directory, "fp32.onnx")
        int8_path = Path(directory, "int8.onnx")
        onnx.save(model, float_path)
        try:
            quantization.quantize_static(
                float_path,
                int8_path,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                op_types_to_quantize=list(QUANTIZED_OPS),
                nodes_to_exclude=list(_list_float_nodes(model.graph)),
                activation_type=quantization.QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,  # 7-bit weights: without VNNI, x86 saturates on 8-bit products
                extra_options={"CalibMovingAverage": True, "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
            )
        except (AssertionError, RuntimeError, ValueError) as error:
            cause = get_first_line(error)
            raise SistaError(f"The classifier does not quantize: {cause} Use `precision='fp16'`.") from error
        finally:
            logging.root.removeHandler(null_handler)
        model = onnx.load(int8_path)
    helper.set_model_props(model, metadata | {PRECISION_KEY: Precision.INT8})
    add_branches(model.graph)
    return model.SerializeToString()


def _list_float_nodes(graph: onnx.GraphProto) -> Iterator[str]:
    """Yield the names of the nodes that are not quantized.

    The first and last layers are the most sensitive to rounding and the cheapest. An Add without a
    following Relu can be in a transformer's residual stream, whose outliers exceed 8 bits. The input
    adapter amplifies differences of one gray level. The source network gets images that calibration does not see.
    """
    scope_nodes = {node.name for node in graph.node if node.name.startswith(FLOAT_SCOPES)}
    yield from sorted(scope_nodes)
    layers = [node.name for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    layers = [name for name in layers if name not in scope_nodes]
    yield from (layers[0], layers[-1])
    relu_inputs = {node.input[0] for node in graph.node if node.op_type == "Relu"}
    yield from (node.name for node in graph.node if node.op_type == "Add" and node.output[0] not in relu_inputs)


def convert_to_symmetric(graph: bytes) -> bytes:
    """Return `graph` in the form that TensorRT requires: int8 activations with zero point 0, float biases."""
    model = load_flat_model(graph)
    initializers = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    nodes = []
    for node in model.graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            x, scale, zero_point = node.input
            if initializers[zero_point].dtype == np.int32:
                initializers[node.output[0]] = (initializers[x] * initializers[scale]).astype(np.float32)
                continue
            if initializers[zero_point].dtype == np.uint8:
                max_level = max(int(initializers[zero_point]), 255 - int(initializers[zero_point]))
                node.input[1:] = f"{scale}/signed", f"{zero_point}/signed"
                initializers[node.input[1]] = np.array(initializers[scale] * max_level / 127, np.float32)
                initializers[node.input[2]] = np.array(0, np.int8)
                if node.op_type == "QuantizeLinear" and initializers[zero_point] == 0:
                    # An unsigned range that starts at zero has absorbed the ReLU before it.
                    node.input[0] = f"{node.output[0]}/relu"
                    nodes.append(helper.make_node("Relu", [x], [node.input[0]]))
        nodes.append(node)
    used_names = {name for node in nodes for name in node.input}
    weights = [numpy_helper.from_array(values, name) for name, values in initializers.items() if name in used_names]
    model.graph.CopyFrom(helper.make_graph(nodes, model.graph.name, model.graph.input, model.graph.output, weights))
    add_branches(model.graph)
    return model.SerializeToString()
