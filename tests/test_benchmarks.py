import argparse
import importlib
import itertools
import pkgutil
import re
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import benchmarks
from benchmarks import accuracy, baseline, pruning, tables
from benchmarks.tasks import SHOT_COUNT, Directories, Task
from benchmarks.trials import METHODS, Column
from sista_edge.runtime.bundle.specs import GanSpec, Pruning
from sista_edge.runtime.data.pen_digits import draw_digit
from sista_edge.runtime.models.discriminator import Discriminator
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.sampler import Sampler
from tests.helpers import ROOT

DOCUMENTED_COMMANDS = sorted(
    {
        command.strip()
        for page in ROOT.glob("docs/*.md")
        for command in re.findall(r"python -m (benchmarks\.[^`#\n]+)", page.read_text())
    }
)


@pytest.fixture
def directories(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 10
    np.savez("mnist-test.npz", images=[draw_digit(label, rng) for label in labels], labels=labels)
    return Directories(tmp_path, tmp_path, tmp_path / "work")


class ArgumentsParsed(Exception):
    """Stops a benchmark before its work starts."""


@pytest.mark.filterwarnings("ignore:.*actual in sys.modules")
@pytest.mark.parametrize("command", DOCUMENTED_COMMANDS)
def test_documented_benchmark_command_parses(command, monkeypatch):
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse_args(parser)
        raise ArgumentsParsed

    module_name, *arguments = command.split()
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setitem(sys.modules, "imagecorruptions", SimpleNamespace(corrupt=None))  # not a dependency
    monkeypatch.setattr(sys, "argv", [module_name, *arguments])
    with pytest.raises(ArgumentsParsed):
        runpy.run_module(module_name, run_name="__main__")


def test_every_benchmark_imports_and_every_argument_parser_is_documented():
    names = [f"benchmarks.{module.name}" for module in pkgutil.iter_modules(benchmarks.__path__)]
    names_with_parser = {name for name in names if hasattr(importlib.import_module(name), "argparse")}
    assert names_with_parser == {command.split()[0] for command in DOCUMENTED_COMMANDS}


def test_pruning_benchmark_reports_ratios_and_rejects_wrong_result(monkeypatch):
    durations = itertools.cycle([0.002, 0.008, 0.004, 0.005, 0.001])

    def run_with_fixed_duration(function, device):
        function()
        return next(durations)

    monkeypatch.setattr(pruning, "time_call", run_with_fixed_duration)
    x, fill = torch.randn(2, 1, 2, 8, 8)
    assert pruning.compare_implementations(x, 20, fill) == ["2", "8 (4x)", "4 (2x)", "5 (2.5x)", "1 (0.5x)"]
    monkeypatch.setattr(pruning, "prune", lambda x, *unused, **options: x)
    with pytest.raises(SystemExit, match="Wrong result"):
        pruning.compare_implementations(x, 20, fill)


def test_shots_are_excluded_from_test_set(directories):
    task = Task("digits", "false-colour")
    shots, scored = (
        {image.tobytes() for image in x} for x in (task.load_shots(directories), task.load_test_set(directories).images)
    )
    assert len(shots) == SHOT_COUNT and len(scored) == 60 - SHOT_COUNT and not shots & scored


@pytest.mark.slow
def test_second_run_reuses_cached_results(directories, monkeypatch, capfd):
    columns = [
        tables.SOURCE,
        Column("bn", METHODS["bn"], trial_count=1),
        Column("MEMO", memo_augmentation="randconv", trial_count=1),
    ]
    table = tables.Table([Task("digits", "source")], columns, accuracy.TABLES["harm"].printer)
    monkeypatch.setitem(accuracy.TABLES, "small", table)
    monkeypatch.setattr(sys, "argv", ["", *map(str, vars(directories).values()), "--tables=small", "--jobs=1"])
    outputs = []
    for _ in range(2):
        accuracy.main()
        outputs.append(capfd.readouterr())
    assert outputs[0].out == outputs[1].out and float(outputs[0].out.splitlines()[2].split("|")[2]) > 90
    assert "trial 0" in outputs[0].err and "trial 0" not in outputs[1].err


def test_baseline_matches_product_networks():
    spec = GanSpec((128, 128, 64, 64, 64), 16, 2)
    blocks = (1, 3)
    source, target, discriminator = (kind(spec) for kind in (Generator, Generator, Discriminator))
    for network in (source, target, discriminator):
        for weight in network.requires_grad_(False).parameters():
            weight += 0.1 * torch.randn_like(weight)
    sampler = Sampler(source, target, Pruning("rewind", 20, 7))
    noise = source.sample_noise(1)
    latents = sampler.sample_latents(1)
    gates = torch.ones(1, 9, dtype=torch.bool)
    image = sampler(latents, gates, noise)
    baseline_image = baseline.generate_rewound_image(source, target, target.map_latents(latents)[0], noise, (7, 8), 20)
    assert (baseline_image - image).abs().mean() < 1e-3 * image.std()
    features = discriminator.compute_features(image)
    for block, actual in zip(blocks, baseline.compute_features(discriminator, image, blocks), strict=True):
        assert (actual - features[block]).abs().max() < 1e-4 * actual.std()
