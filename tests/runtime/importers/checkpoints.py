"""Writing checkpoints in the public layouts, with a conformance case's weights at full or reduced width."""

import json
import pickle
import sys
import types
import zlib
from argparse import Namespace
from collections import OrderedDict, defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import torch

CASE_DIRECTORY = Path(__file__).with_name("conformance")


def generate_tensor(name, entry):
    if "value" in entry:
        return torch.from_numpy(np.array(entry["value"], entry["dtype"]))
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.tensor(rng.normal(entry["mean"], entry["std"], entry["shape"]), dtype=torch.float32)


def generate_networks(case, resize=lambda shape: shape):
    networks = json.loads((CASE_DIRECTORY / f"{case}.json").read_text())["networks"]
    return {
        name: {
            key: generate_tensor(f"{name}.{key}", entry | {"shape": resize(entry.get("shape", []))})
            for key, entry in entries.items()
        }
        for name, entries in networks.items()
    }


def generate_tiny_networks(case):
    """Return the networks of `case` with 1/64 of the channels."""

    def reduce_channels(shape):
        spatial_ndim = 2 if len(shape) > 1 and shape[-1] == shape[-2] <= 256 else 0
        channels = shape[: len(shape) - spatial_ndim]
        return [size // 64 + size % 64 if size >= 64 else size for size in channels] + shape[len(channels) :]

    return generate_networks(case, reduce_channels)


def save_rosinality(networks, file, **options):
    optimizer_state = torch.optim.Adam([torch.zeros(2, requires_grad=True)]).state_dict()
    extras = {"g_optim": optimizer_state, "args": Namespace(size=256, path=Path("data")), "ada_aug_p": np.float64(0)}
    torch.save(extras | networks, file, **options)
    return file


def save_encoder(state, encoder_type, file, decoder=(), latent_avg=None):
    entries = {f"encoder.{key}": value for key, value in state.items()}
    entries |= {f"decoder.{key}": value for key, value in dict(decoder).items()}
    options = {"encoder_type": encoder_type, "start_from_latent_avg": latent_avg is not None}
    torch.save({"state_dict": entries, "opts": options, "latent_avg": latent_avg}, file)
    return file


def _reconstruct_persistent_obj(record):
    raise AssertionError("the unpickler executed a function from the checkpoint")


class PersistentModule:
    """Pickles in the format of NVIDIA's `persistent_class` modules."""

    def __init__(self, state, attributes):
        parameters = OrderedDict()
        child_states = defaultdict(dict)
        for key, tensor in state.items():
            name, _, child_key = key.partition(".")
            if child_key:
                child_states[name][child_key] = tensor
            else:
                parameters[name] = torch.nn.Parameter(tensor)
        self.state = attributes | {
            "_parameters": parameters,
            "_buffers": OrderedDict(),
            "_non_persistent_buffers_set": set(),
            "weight_gain": np.float64(0.1),
            "_modules": OrderedDict(
                (name, PersistentModule(child_states[name], attributes)) for name in sorted(child_states)
            ),
        }

    def __reduce__(self):
        record = {"type": "class", "version": 6, "module_src": "open('ran', 'w')", "state": self.state}
        return _reconstruct_persistent_obj, (record,)


def save_nvidia(networks, file, **attributes):
    content = {name: PersistentModule(state, {"conv_clamp": 256} | attributes) for name, state in networks.items()}
    if "G_ema" in networks:
        content = {"G": PersistentModule({key: value + 1 for key, value in networks["G_ema"].items()}, {})} | content
    return dump_with_module_name(content, file, "torch_utils.persistence", _reconstruct_persistent_obj)


def dump_with_module_name(content, file, module_name, member):
    """Pickle `content` to `file`, with `member` recorded as an attribute of `module_name`."""
    module = types.ModuleType(module_name)
    setattr(module, member.__name__, member)
    parents = dict.fromkeys((module_name.rsplit(".", depth)[0] for depth in range(3)), module)
    with mock.patch.dict(sys.modules, parents), mock.patch.object(member, "__module__", module_name):
        Path(file).write_bytes(pickle.dumps(content, 4))
    return file
