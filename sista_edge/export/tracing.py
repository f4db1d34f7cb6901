"""Conversion of a module to an ONNX graph with `torch.export`. The weights become graph inputs.

`TRANSLATIONS` covers the ATen operators that common networks would otherwise need decomposed. A translation
raises `NotImplementedError` for arguments that it does not support, and the whole program is then decomposed.
"""

import copy
import gc
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from sista_edge.errors import SistaError, get_first_line

aten = torch.ops.aten
op: Any = opset18
METADATA_OPERATORS = (aten._assert_tensor_metadata.default, aten.sym_size.int)
EXPORTER_LOGGERS = (
    "torch.export",
    "torch._export",
    "torch._subclasses",
    "torch.fx",
    "torch.onnx",
    "onnxscript",
    "onnx_ir",
)
OPSET = 18  # the exporter's lowest native opset. TensorRT 10 parses opsets 9 to 20


def trace_module(module: nn.Module, inputs: Mapping[str, Tensor], output_names: Sequence[str]) -> ir.Model:
    """Return the unoptimized graph of `module`, which must be on the CPU.

    Its inputs are `inputs`, with a dynamic dimension 0, then the parameters and buffers under their names.
    The example `inputs` need at least 2 rows, because `torch.export` treats sizes 0 and 1 as constants.
    """
    arguments = tuple(inputs.values())
    dynamic_shapes = torch.export.ShapesCollection()
    for tensor in arguments:
        dynamic_shapes[tensor] = {0: Dim.DYNAMIC}

    def export_program() -> ExportedProgram:
        with redirect_stderr(io.StringIO()):  # a failure prints the partial graph
            return torch.export.export(module.eval(), arguments, dynamic_shapes=dynamic_shapes, strict=False)

    with torch.no_grad(), _configure_exporter():
        try:
            model = _convert_program(export_program, list(inputs), list(output_names))
        except Exception as error:  # the exporter's exceptions share no base class
            cause = get_first_line(error.__cause__ or error)
            raise SistaError(f"The network does not export to ONNX: {cause}") from error
    weights = get_weights(module)
    for name in [name for name in model.graph.initializers if name in weights]:
        value = model.graph.initializers.pop(name)
        value.const_value = None
        model.graph.inputs.append(value)
    return model


def get_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `module`, with its non-persistent buffers."""
    return dict(module.named_buffers(remove_duplicate=False)) | module.state_dict()


def _convert_program(
    export_program: Callable[[], ExportedProgram], input_names: list[str], output_names: list[str]
) -> ir.Model:
    def convert_to_onnx(source: ExportedProgram, **options: Any) -> ir.Model:
        options |= {"input_names": input_names, "output_names": output_names, "opset_version": OPSET}
        result = torch.onnx.export(source, dynamo=True, optimize=False, verbose=False, **options)
        assert result is not None
        return result.model

    # Decomposition traces the program twice more, which is over half of the export time. It is needed
    # only if an operator mutates a shared tensor or has no translation.
    program = export_program()
    if _remove_mutations(program.graph_module):
        undecomposed = copy.copy(program)
        undecomposed.run_decompositions = lambda *args, **kwargs: undecomposed
        with suppress(torch.onnx.OnnxExporterError):
            return convert_to_onnx(undecomposed, custom_translation_table=TRANSLATIONS)
        program = export_program()  # the failed conversion has edited the graph
    return convert_to_onnx(program)


@contextmanager
def _configure_exporter() -> Iterator[None]:
    """Disable the exporter's warnings and logs, and work that does not affect the result."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, EXPORTER_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if gc.isenabled():  # tracing allocates millions of objects, and each full collection visits them all
            gc.disable()
            stack.callback(gc.enable)
        if hasattr(fx.config, "do_not_emit_stack_traces"):
            stack.enter_context(mock.patch.object(fx.config, "do_not_emit_stack_traces", True))
        with warnings.catch_warnings(action="ignore"):
            yield


def _remove_mutations(module: fx.GraphModule) -> bool:
    """Replace in-place operators where that preserves the result. Return whether none remains."""
    for node in module.graph.nodes:
        if not isinstance(node.target, torch._ops.OpOverload) or not node.target._schema.is_mutable:
            continue
        schema = node.target._schema
        overloads = getattr(aten, schema.name.removeprefix("aten::").removesuffix("_"), None)
        replacement = getattr(overloads, schema.overload_name or "default", None)
        dtypes = {getattr(source.meta.get("val"), "dtype", None) for source in node.all_input_nodes}
        if replacement is None or replacement._schema.is_mutable or len(dtypes) > 1 or not _is_unshared(node.args[0]):
            return False
        node.target = replacement
    module.recompile()
    return True


def _is_unshared(node: Any) -> bool:
    """Whether `node` is an intermediate result whose memory has a single reader."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    reader_count = sum(user.target not in METADATA_OPERATORS for user in node.users)
    return reader_count == 1 and (not node.target.is_view or _is_unshared(node.args[0]))


def _translate_conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> Any:
    """Unlike the default translation, this does not add a bias of zeros."""
    return op.Conv(x, weight, bias, **_get_convolution_attributes(weight, stride, padding, dilation, groups))


def _translate_conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    output_padding: Sequence[int] = (0, 0),
    groups: int = 1,
    dilation: Sequence[int] = (1, 1),
) -> Any:
    if any(output_padding):
        raise NotImplementedError(f"output_padding={output_padding}")
    attributes = _get_convolution_attributes(weight, stride, padding, dilation, groups)
    return op.ConvTranspose(x, weight, bias, **attributes)


def _get_convolution_attributes(
    weight: Any, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> dict[str, Any]:
    if not len(stride) == len(padding) == len(dilation) == 2:
        raise NotImplementedError(f"stride={stride}, padding={padding}, dilation={dilation}")
    pads = [*padding, *padding]
    return {"dilations": dilation, "group": groups, "kernel_shape": weight.shape[2:], "pads": pads, "strides": stride}


def _translate_batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float, *_: Any
) -> Any:
    if training or weight is None or bias is None:
        raise NotImplementedError("batch_norm with batch statistics, or without weight and bias")
    return op.BatchNormalization(x, weight, bias, mean, variance, epsilon=eps)


def _translate_adaptive_avg_pool2d(x: Any, output_size: Sequence[int]) -> Any:
    if list(output_size) != [1, 1]:
        raise NotImplementedError(f"output_size={output_size}")
    return op.GlobalAveragePool(x)


def _translate_eye(size: int, dtype: int = ir.DataType.FLOAT, **_: Any) -> Any:
    return op.Constant(value=ir.tensor(np.eye(size, dtype=ir.DataType(dtype).numpy())))


def _translate_and(left: Any, right: Any) -> Any:
    if left.dtype != ir.DataType.BOOL:
        raise NotImplementedError(f"dtype={left.dtype}")
    return op.And(left, right)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.__and__.Tensor: _translate_and,
    aten.adaptive_avg_pool2d.default: _translate_adaptive_avg_pool2d,
    aten.batch_norm.default: _translate_batch_norm,
    aten.conv2d.default: _translate_conv2d,
    aten.conv_transpose2d.input: _translate_conv_transpose2d,
    aten.eye.default: _translate_eye,
    aten.numpy_T.default: lambda x: op.Transpose(x),
    aten.outer.default: lambda left, right: op.Mul(op.Unsqueeze(left, [1]), right),
    aten.rsub.Scalar: lambda x, other: op.Sub(op.CastLike(other, x), x),
    aten.square.default: lambda x: op.Mul(x, x),
    aten.to.device: lambda x, device, dtype, *_: op.Cast(x, to=dtype),
    aten.to.dtype: lambda x, dtype, *_: op.Cast(x, to=dtype),
}
