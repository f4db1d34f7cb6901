"""The pruning kernel as a TensorRT `IPluginV3`. Call `register_plugin` before any use of an engine."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from sista_edge.kernels.hardware.tensorrt_library import load_tensorrt
from sista_edge.kernels.pruning.launch import PLUGIN_NAME, PLUGIN_NAMESPACE, PLUGIN_VERSION, BufferAddresses, LaunchPlan

trt = load_tensorrt()
GATE_INPUT_INDEX = 1  # the inputs are x, gate and, for rewind, fill
PLUGIN_INTERFACES = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)
RANK_FIELD_NAME = trt.FallbackString("rank")  # a PluginField does not own its name


def _create_fields(rank: int) -> tuple[Any, Any]:
    """Return the `rank` field and its collection. Keep references to both: TensorRT 10.3 does not."""
    field = trt.PluginField(RANK_FIELD_NAME, np.array([rank], np.int32), trt.PluginFieldType.INT32)
    return field, trt.PluginFieldCollection_(trt.PluginFieldCollection([field]))


class PrunePlugin(*PLUGIN_INTERFACES):  # type: ignore[misc]
    def __init__(self, rank: int) -> None:
        for base in PLUGIN_INTERFACES:
            base.__init__(self)
        self.plugin_name = PLUGIN_NAME
        self.plugin_version = PLUGIN_VERSION
        self.plugin_namespace = PLUGIN_NAMESPACE
        self.num_outputs = 1
        self.rank = rank
        self.field, self.fields = _create_fields(rank)

    def get_capability_interface(self, capability: Any) -> "PrunePlugin":
        return self

    def clone(self) -> "PrunePlugin":
        return PrunePlugin(self.rank)

    def attach_to_context(self, context: Any) -> "PrunePlugin":
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return self.fields

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        return [input_types[0]]

    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Any, builder: Any) -> list[Any]:
        return [trt.DimsExprs(inputs[0])]

    def supports_format_combination(self, position: int, tensors: Sequence[Any], input_count: int) -> bool:
        x = tensors[0].desc
        tensor = tensors[position].desc
        expected_type = trt.int32 if position == GATE_INPUT_INDEX else x.type
        is_linear = tensor.format == trt.TensorFormat.LINEAR
        return is_linear and tensor.type == expected_type and x.type in (trt.float32, trt.float16)

    def get_workspace_size(self, inputs: Sequence[Any], outputs: Any) -> int:
        return LaunchPlan(tuple(inputs[0].max), inputs[0].desc.type.itemsize, self.rank).workspace_bytes

    def enqueue(self, tensors: Sequence[Any], _: Any, inputs: Any, outputs: Any, workspace: int, stream: int) -> None:
        """Launch the kernels. `tensors` describes the inputs, and `inputs` and `outputs` hold device pointers."""
        from sista_edge.kernels.hardware.driver import check_result, driver  # a build without a GPU needs no bindings
        from sista_edge.kernels.pruning import cuda

        plan = LaunchPlan(tuple(tensors[0].dims), tensors[0].type.itemsize, self.rank)
        x, gate, fill = (*inputs, 0)[:3]
        buffers = BufferAddresses(x=x, fill=fill, gate=gate, output=outputs[0], workspace=workspace)
        cuda.launch_kernels(plan, buffers, int(check_result(driver.cuCtxGetDevice())), stream)

    # The bindings require these three methods, although the plugin has no state to update.
    def configure_plugin(self, inputs: Any, outputs: Any) -> None: ...

    def on_shape_change(self, inputs: Any, outputs: Any) -> None: ...

    def set_tactic(self, tactic: int) -> None: ...


class PruneCreator(trt.IPluginCreatorV3One):  # type: ignore[misc,name-defined]
    def __init__(self) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.name = PLUGIN_NAME
        self.plugin_version = PLUGIN_VERSION
        self.plugin_namespace = PLUGIN_NAMESPACE
        self.field, self.fields = _create_fields(0)
        self.field_names = self.fields

    def create_plugin(self, name: str, fields: Any, phase: Any) -> PrunePlugin:
        return PrunePlugin(int(fields[0].data[0]))


@cache
def register_plugin() -> PruneCreator:
    """Add the creator to TensorRT's plugin registry once. `cache` also keeps the creator alive."""
    creator = PruneCreator()
    trt.get_plugin_registry().register_creator(creator, PLUGIN_NAMESPACE)
    return creator
