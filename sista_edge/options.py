"""The option types and range checks that the commands share."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

from sista_edge.errors import UsageError

MODEL_VARIABLE = "SISTA_EDGE_MODEL"

type PathLike = str | Path


class Choice(StrEnum):
    """The values of one option. A member prints, compares and serializes as its string."""

    def __repr__(self) -> str:
        return repr(self.value)

    @classmethod
    def parse(cls, parameter: str, value: str, choices: Iterable[Self] | None = None) -> Self:
        """Return the member `value`, or raise `UsageError` for `parameter` if it is not among `choices`."""
        members = list(choices or cls)
        if value not in members:
            raise UsageError(f"`{parameter}` must be one of {', '.join(members)}, not '{value}'.")
        return cls(value)


class Backend(Choice):
    AUTO = "auto"
    TORCH = "torch"
    ONNXRUNTIME = "onnxruntime"
    TENSORRT = "tensorrt"


class Precision(Choice):
    AUTO = "auto"
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"
    INT8 = "int8"


GRAPH_PRECISIONS = (Precision.FP32, Precision.FP16, Precision.INT8)
INFERENCE_PRECISIONS = (Precision.AUTO, *GRAPH_PRECISIONS)
SAMPLING_PRECISIONS = (Precision.AUTO, Precision.FP32, Precision.BF16, Precision.FP16)
TRAINING_PRECISIONS = (Precision.AUTO, Precision.FP32, Precision.BF16)


class ExportFormat(Choice):
    ONNX = "onnx"
    TENSORRT = "tensorrt"


class PruneMode(Choice):
    NONE = "none"
    ZERO = "zero"
    REWIND = "rewind"


class MethodName(Choice):
    TWINS = "twins"
    SISTA = "sista"
    NO_SHOT = "noshot"
    BATCH_NORM = "bn"
    NRC = "nrc"
    DAPL = "dapl"
    TWINS_DAPL = "twins-dapl"
    TWINS_CLUSTER = "twins-cluster"


class DeviceType(Choice):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


@dataclass(frozen=True)
class Device:
    """A requested device. `index` is None unless the request was `cuda:N`."""

    type: DeviceType
    index: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse "auto", "cpu", "cuda" or "cuda:N". Raise `UsageError` for any other `text`."""
        if text in DeviceType:
            return cls(DeviceType(text))
        prefix, _, index = text.partition(":")
        if prefix != DeviceType.CUDA or not index.isdecimal():
            raise UsageError(f"`device` must be auto, cpu, cuda or cuda:N, not '{text}'.")
        return cls(DeviceType.CUDA, int(index))

    @property
    def is_cpu(self) -> bool:
        return self.type is DeviceType.CPU

    @property
    def is_cuda(self) -> bool:
        return self.type is DeviceType.CUDA

    def __str__(self) -> str:
        return self.type.value if self.index is None else f"{self.type}:{self.index}"


AUTO_DEVICE = Device(DeviceType.AUTO)
CPU_DEVICE = Device(DeviceType.CPU)
CUDA_DEVICE = Device(DeviceType.CUDA)


@dataclass(frozen=True)
class ExecutionConfig:
    """Where and how a network runs. `commands.backend_selection` resolves the "auto" values."""

    backend: Backend = Backend.AUTO
    device: Device = AUTO_DEVICE
    precision: Precision = Precision.AUTO

    @classmethod
    def parse(
        cls, backend: str, device: str, precision: str, precisions: Iterable[Precision] = INFERENCE_PRECISIONS
    ) -> Self:
        """Parse a command's options. Raise `UsageError` for an unknown value or one not in `precisions`."""
        parsed_backend = Backend.parse("backend", backend)
        return cls(parsed_backend, Device.parse(device), Precision.parse("precision", precision, precisions))


def get_model_name(model: PathLike | None, default: str | None = None) -> PathLike:
    """Return `model`, else `$SISTA_EDGE_MODEL`, else `default`. Raise `UsageError` if all are unset."""
    name = model if model is not None else os.environ.get(MODEL_VARIABLE) or default
    if not name:
        raise UsageError(f"No model was given. Pass `model`, or set {MODEL_VARIABLE}.")
    return name


def check_range(parameter: str, value: float | None, minimum: float, maximum: float) -> None:
    """Raise `UsageError` for `parameter` unless `value` is None or within the inclusive bounds."""
    if value is not None and not minimum <= value <= maximum:
        raise UsageError(f"`{parameter}` must be from {minimum} to {maximum}, not {value}.")
