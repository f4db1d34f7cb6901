import os
import pickle
import random
import zipfile
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import pytest
import safetensors.torch
import torch

from sista_edge.errors import SistaError
from sista_edge.runtime.importers.checkpoint import read_checkpoint
from tests.runtime.importers.checkpoints import dump_with_module_name

FILE = Path("file")
SAVERS = {
    "zip": torch.save,
    "legacy": lambda content, file: torch.save(content, file, _use_new_zipfile_serialization=False),
    "pickle": lambda content, file: file.write_bytes(pickle.dumps(content)),
}
parametrize_formats = pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)


@parametrize_formats
def test_tensors_round_trip_with_any_strides_and_dtype(save):
    base = torch.randn(4, 6)
    state = {"t": base.t(), "slice": base[1:, ::2], "half": base.half(), "bf16": base.bfloat16()}
    state |= {"count": torch.tensor(3), "empty": torch.zeros(0), "parameter": torch.nn.Parameter(base)}
    save({"net": state, "args": Namespace(mean=[0.5], size=8)}, FILE)
    entries = read_checkpoint(FILE)
    assert all(torch.equal(entries[f"net.{key}"], value) for key, value in state.items())
    assert (entries["args.mean"], entries["args.size"]) == ([0.5], 8)


@parametrize_formats
def test_pickled_module_has_state_dict_keys(save):
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    save(network, FILE)
    entries = read_checkpoint(FILE)
    assert all(torch.equal(entries[key], value) for key, value in network.state_dict().items())


class PickledCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@parametrize_formats
def test_pickled_calls_are_not_executed(save):
    calls = [PickledCall(os.mkdir, "ran"), PickledCall(exec, "open('ran', 'w')"), PickledCall(os.system, "touch ran")]
    # PyTorch's own _load_from_bytes would unpickle its argument with no restrictions.
    calls.append(PickledCall(torch.storage._load_from_bytes, pickle.dumps(calls[0])))
    save({"calls": calls, "weight": torch.ones(2)}, FILE)
    assert read_checkpoint(FILE)["weight"].tolist() == [1, 1]
    assert list(Path().iterdir()) == [FILE]


def test_cyclic_and_shared_containers_are_visited_once():
    cycle = {}
    cycle["parent"] = cycle
    tree = {"leaf": 1}
    for _ in range(60):
        tree = {"left": tree, "right": tree}
    torch.save({"cycle": cycle, "tree": tree}, FILE)
    assert len(read_checkpoint(FILE)) < 200


class Network:
    pass


def write_zip(*names):
    with zipfile.ZipFile(FILE, "w") as archive:
        for name in names:
            archive.writestr(name, "")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: None, "not a file"),
        (FILE.touch, "empty"),
        (lambda: FILE.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda: FILE.write_text("\n<!DOCTYPE html>"), "HTML page"),
        (lambda: FILE.write_text("weights"), "not a PyTorch"),
        (lambda: write_zip("models/a.pt"), "Extract"),
        (lambda: write_zip("a/data.pkl", "a/constants.pkl"), "TorchScript"),
        (lambda: dump_with_module_name((Network(),), FILE, "dnnlib.tflib.network", Network), "TensorFlow"),
    ],
)
def test_unsupported_format_is_identified(write, message):
    write()
    with pytest.raises(SistaError, match=message):
        read_checkpoint(FILE)


@pytest.mark.parametrize("save", [*SAVERS.values(), safetensors.torch.save_file])
def test_corrupt_file_raises_only_sista_error(save):
    save({"weight": torch.randn(30), "bias": torch.randn(3)}, FILE)
    content = FILE.read_bytes()
    rng = random.Random(0)
    for length in range(1, len(content) - 1, 23):
        FILE.write_bytes(content[:length])
        with pytest.raises(SistaError):
            read_checkpoint(FILE)
    for _ in range(200):
        corrupted = bytearray(content)
        corrupted[rng.randrange(len(corrupted))] = rng.randrange(256)
        FILE.write_bytes(corrupted)
        with suppress(SistaError):
            read_checkpoint(FILE)
