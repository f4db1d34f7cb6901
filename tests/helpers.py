"""Small inputs for tests that care about behavior, not accuracy."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

from sista_edge import api
from sista_edge.runtime.adapt import methods
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.data.pen_digits import draw_digit
from sista_edge.runtime.models.backbones import get_size_arguments
from sista_edge.runtime.optim.steps import set_learning_rate

ROOT = Path(__file__).parents[1]
QUICK = {"steps": 5, "samples": 16, "epochs": 1, "guard": False}
QUICK_OPTIONS = ["--steps=5", "--samples=16", "--epochs=1", "--no-guard"]
TINY_TRAINING = {"width": 8, "effort": 0.001}


def mark_slow(*values):
    """Return parameters of one value each that `make test` leaves out."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def write_digits(directory, digits=range(10), count=3, shift=lambda pixels: pixels, seed=0):
    rng = np.random.default_rng(seed)
    for digit in digits:
        (directory / str(digit)).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(shift(draw_digit(digit, rng))).save(directory / str(digit) / f"{index}.png")
    return directory


def import_random_classifier(architecture, size, directory):
    """Return a bundle with the classes a and b, random weights and no generator."""
    library, _, name = architecture.rpartition(":")
    torch.manual_seed(0)
    if library:
        network = torchvision.models.get_model(name, num_classes=2)
    else:
        network = timm.create_model(name, num_classes=2, **get_size_arguments(name, size))
    torch.save(network.state_dict(), directory / "weights.pt")
    options = {"arch": architecture, "classes": "a,b", "size": size, "export": False}
    return api.import_(classifier=directory / "weights.pt", out=directory / "bundle", **options).out


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def list_names(directory="."):
    return sorted(path.name for path in Path(directory).iterdir())


def replace_file(directory, name, content):
    """With a matching checksum, so that only a check of the behavior can notice."""
    Bundle.open(directory).add_files({name: content})


def edit_manifest(directory, change):
    manifest = json.loads((directory / "manifest.json").read_text())
    change(manifest)
    (directory / "manifest.json").write_text(json.dumps(manifest))


def start_python(*arguments, cwd=None):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=cwd, env=environment, **pipes)


def shorten_style_fitting(monkeypatch):
    """No option shortens the filter fit, and some methods refuse `steps`, which shortens the inversion."""
    monkeypatch.setattr("sista_edge.runtime.adapt.style.filters.STEPS", 10)
    fitting = replace(methods.NARROW_PRESET.filter_fitting, steps=QUICK["steps"])
    monkeypatch.setattr(methods, "NARROW_PRESET", replace(methods.NARROW_PRESET, filter_fitting=fitting))


def inject_divergence(monkeypatch, learner_module):
    """Give the learner in `learner_module` a learning rate that makes its weights overflow."""
    monkeypatch.setattr(
        f"sista_edge.runtime.adapt.learners.{learner_module}.set_learning_rate",
        lambda optimizer, _, step, total: set_learning_rate(optimizer, 1e30, step, total),
    )


def interrupt_at(stage_name, step):
    def raise_at_step(stage, done, total):
        if (stage, done) == (stage_name, step):
            raise KeyboardInterrupt

    return raise_at_step
