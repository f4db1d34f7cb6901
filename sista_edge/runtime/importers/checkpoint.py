"""Reading safetensors files, `torch.save` files and plain pickles without executing their code.

`torch.load(weights_only=True)` rejects most real checkpoints: it cannot skip an unknown class, or read
NVIDIA's pickle protocol. This unpickler imports nothing. The globals in `REBUILDERS` map to functions
that rebuild tensors and arrays, and all others map to `PickledObject`.
"""

import io
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from sista_edge.errors import SistaError, get_first_line

type Entries = dict[str, Any]
"""Each tensor, scalar and container of a checkpoint, keyed by its dotted path. The root's key is empty."""

LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
STORAGE_TYPES = ("Float", "Half", "BFloat16", "Double", "Long", "Int", "Short")
STORAGE_DTYPES = {f"{name}Storage": getattr(torch, name.lower()) for name in STORAGE_TYPES}
MODULE_CONTAINERS = ("_modules", "_parameters", "_buffers")  # omitted from paths, as in a state dict
SCALAR_TYPES = (str, int, float, type(None))
SCALAR_TYPE_CODE = re.compile(r"[biufU]\d+")  # NumPy's booleans, integers, floats and strings
MAX_ARRAY_LENGTH = 100_000  # a longer NumPy array is not metadata, and loads as an empty list


def read_checkpoint(path: Path) -> Entries:
    """Return the flattened content of `path`. Raise `SistaError` if it is corrupt or of another format."""
    if not path.is_file():
        raise SistaError(f"{path} is not a file. Check the path.")
    file_size = path.stat().st_size
    with path.open("rb") as stream:
        header = stream.peek(512)
        try:
            # safetensors starts with the 8-byte length of its JSON header.
            if header[8:9] == b"{" and int.from_bytes(header[:8], "little") < file_size:
                return dict(safetensors.torch.load_file(path))
            if header.startswith(b"PK"):
                content = _read_zip(stream, file_size)
            elif header.startswith(pickle.PROTO):
                content = _read_pickles(stream, file_size)
            else:
                raise _UnsupportedFormatError(_describe_unknown_format(header))
            return {"": content} | dict(_flatten_items(content, "", set()))
        except _UnsupportedFormatError as error:
            raise SistaError(f"{path} is {error}") from None
        except Exception as error:  # a corrupt pickle can raise any exception
            raise SistaError(f"{path} is corrupt or truncated ({get_first_line(error)}). Download it again.") from error


class _UnsupportedFormatError(Exception):
    """The message completes "{path} is" with the actual format and a hint."""


def _describe_unknown_format(header: bytes) -> str:
    if not header:
        return "empty. Download it again."
    if header.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not a checkpoint. Run 'git lfs pull'."
    if header.lstrip().startswith(b"<"):
        return "an HTML page, not a checkpoint. Download it again."
    if header[257:262] == b"ustar":
        return "a tar archive, or in PyTorch's earliest format. Extract it, or load it and save it again."
    return "not a PyTorch, pickle or safetensors checkpoint."


def _read_zip(stream: BinaryIO, file_size: int) -> Any:
    """Read the `torch.save` format of PyTorch 1.6 and later."""
    archive = zipfile.ZipFile(stream)
    root = archive.namelist()[0].split("/")[0]
    if f"{root}/constants.pkl" in archive.namelist():
        raise _UnsupportedFormatError("a TorchScript program. Save its state_dict() instead.")
    if f"{root}/data.pkl" not in archive.namelist():
        raise _UnsupportedFormatError("a zip archive, not a checkpoint. Extract it first.")
    with archive.open(f"{root}/data.pkl") as member:
        unpickler = _RestrictedUnpickler(io.BytesIO(member.read(file_size)), max_storage_bytes=file_size)
    content = unpickler.load()
    for key, storage in unpickler.storages.items():
        with archive.open(f"{root}/data/{key}") as member:
            _read_storage(member, storage)
    return content


def _read_pickles(stream: BinaryIO, file_size: int) -> Any:
    """Read a plain pickle, or the `torch.save` format before PyTorch 1.6.

    That format is five pickles (magic number, version, platform, content, storage keys), then the storages.
    """
    first_value = _RestrictedUnpickler(stream).load()
    if not isinstance(first_value, int) or first_value != LEGACY_MAGIC_NUMBER:
        return first_value
    for _ in ("version", "platform"):
        _RestrictedUnpickler(stream).load()
    unpickler = _RestrictedUnpickler(stream, max_storage_bytes=file_size)
    content = unpickler.load()
    storage_keys = _RestrictedUnpickler(stream).load()
    if set(storage_keys) != unpickler.storages.keys():
        raise ValueError("the storage keys do not match the tensors")
    for key in storage_keys:
        stream.read(8)  # the element count
        _read_storage(stream, unpickler.storages[key])
    return content


def _read_storage(stream: Any, storage: Tensor) -> None:
    byte_count = stream.readinto(storage.view(torch.uint8).numpy())
    if byte_count != storage.nbytes:
        raise EOFError(f"a storage has {byte_count} bytes, expected {storage.nbytes}")


def _flatten_items(container: Any, prefix: str, visited_ids: set[int]) -> Iterator[tuple[str, Any]]:
    # Configuration objects can have reference cycles.
    if not isinstance(container, dict | list | tuple) or id(container) in visited_ids:
        return
    visited_ids.add(id(container))
    for key, item in dict.items(container) if isinstance(container, dict) else enumerate(container):
        if key in MODULE_CONTAINERS:
            yield from _flatten_items(item, prefix, visited_ids)
        elif isinstance(key, str | int) and isinstance(item, (Tensor, dict, list, tuple, *SCALAR_TYPES)):
            yield f"{prefix}{key}", item
            yield from _flatten_items(item, f"{prefix}{key}.", visited_ids)


class PickledObject(dict[Any, Any]):
    """A placeholder for any pickled class or function. It stores an instance's attributes as its items."""

    module_name = ""
    class_name = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __call__(self, *args: Any) -> "PickledObject":
        return PickledObject()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    # The unpickler calls these on subclasses of list and set.
    append = __call__
    extend = __call__
    add = __call__


class _RestrictedUnpickler(pickle.Unpickler):
    """Rebuilds tensors as views of uninitialized `storages`, which the caller reads after `load`."""

    def __init__(self, stream: BinaryIO, max_storage_bytes: int = 0) -> None:
        super().__init__(stream, encoding="latin1")
        self.storages: dict[str, Tensor] = {}
        self.available_bytes = max_storage_bytes

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("dnnlib.tflib"):
            raise _UnsupportedFormatError(
                "a TensorFlow pickle. Convert it first, with legacy.py from NVIDIA's stylegan2-ada-pytorch."
            )
        if module.startswith("torch") and name.endswith("Storage"):
            return STORAGE_DTYPES.get(name, torch.uint8)
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        # Each call returns a new object, because a pickle can set attributes on it.
        if rebuild := REBUILDERS.get(f"{module}.{name}".replace("numpy._core.", "numpy.core.")):  # NumPy 2 and 1
            return partial(rebuild)
        return type("PickledObject", (PickledObject,), {"module_name": module, "class_name": name})

    def persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] == "module":
            return persistent_id[1]
        _, dtype, key, _, element_count = persistent_id[:5]
        if key not in self.storages:
            self.available_bytes -= element_count * dtype.itemsize
            if self.available_bytes < 0:
                raise ValueError("the declared storages exceed the file size")
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        return self.storages[key]


class _PickledDtype:
    def __init__(self, type_code: str, *_: Any) -> None:
        self.type_code = type_code
        self.byte_order = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _PickledArray(list[Any]):
    """The flattened values of a NumPy array, such as class names or channel statistics."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        dtype, _, data = state[-3:]
        self.extend(_decode_array(data, dtype))


def _decode_array(data: Any, dtype: _PickledDtype) -> list[Any]:
    """Return the values in `data`, or an empty list if it is structured or exceeds `MAX_ARRAY_LENGTH`."""
    if isinstance(data, list):  # dtype=object
        return data
    if not SCALAR_TYPE_CODE.fullmatch(dtype.type_code) or not data:
        return []
    buffer = data.encode("latin1") if isinstance(data, str) else data  # Python 2 wrote bytes as str
    values = np.frombuffer(buffer, np.dtype(dtype.byte_order + dtype.type_code))
    return values.tolist() if len(values) <= MAX_ARRAY_LENGTH else []


def _rebuild_tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> Tensor:
    return Tensor.as_strided(storage, shape, strides, offset)


REBUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, tensor_type, args, _: rebuild(*args),
    "torch.storage._load_from_bytes": lambda content: _read_pickles(io.BytesIO(content), len(content)),
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # bytes, in protocol 2
    # NVIDIA's modules. The source code in the record is discarded.
    "torch_utils.persistence._reconstruct_persistent_obj": lambda record: record["state"],
    "numpy.dtype": _PickledDtype,
    "numpy.core.multiarray._reconstruct": lambda *_: _PickledArray(),
    "numpy.core.multiarray.scalar": lambda dtype, data: next(iter(_decode_array(data, dtype)), None),
    "numpy.core.numeric._frombuffer": lambda data, dtype, *_: _decode_array(data, dtype),
}
