import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from sista_edge import api
from sista_edge.kernels.hardware.tensorrt_library import find_tensorrt_package
from sista_edge.runtime.data.domain_shifts import apply_false_color
from sista_edge.runtime.data.pen_digits import draw_digit
from sista_edge.runtime.system.host_memory import retain_freed_memory
from tests.helpers import QUICK, shorten_style_fitting, write_digits

TRACE_VARIABLE = "SISTA_EDGE_TEST_TRACES"


def pytest_configure(config):
    """Give all workers and their subprocesses one directory of traced graphs."""
    if TRACE_VARIABLE not in os.environ:
        directory = tempfile.TemporaryDirectory()
        config.add_cleanup(directory.cleanup)
        os.environ[TRACE_VARIABLE] = directory.name


def create_cache_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    (directory / "traces").symlink_to(Path(os.environ[TRACE_VARIABLE]))
    return str(directory)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("tensorrt") and not find_tensorrt_package():
        pytest.skip("needs TensorRT")


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """The cache of fixtures with a wider scope than one test."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SISTA_EDGE_CACHE", create_cache_directory(tmp_path_factory))
        yield


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path, tmp_path_factory):
    torch.manual_seed(0)
    monkeypatch.delenv("SISTA_EDGE_MODEL", raising=False)
    monkeypatch.setenv("SISTA_EDGE_CACHE", create_cache_directory(tmp_path_factory))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def brief_style_fitting(request, monkeypatch):
    if not request.node.get_closest_marker("accuracy"):
        shorten_style_fitting(monkeypatch)


@pytest.fixture(autouse=True)
def retained_memory():
    """As on the command line. Page faults would otherwise take much of the time of large tensors."""
    with retain_freed_memory():
        yield


@pytest.fixture(scope="session")
def shot(tmp_path_factory):
    path = tmp_path_factory.mktemp("shot") / "shot.png"
    Image.fromarray(apply_false_color(draw_digit(3, np.random.default_rng(1)))).save(path)
    return path


@pytest.fixture(scope="session")
def labeled(tmp_path_factory):
    """30 digits in class directories."""
    return write_digits(tmp_path_factory.mktemp("labeled"))


@pytest.fixture(scope="session")
def false_color_digits(tmp_path_factory):
    """200 digits in class directories."""
    return write_digits(tmp_path_factory.mktemp("false-color"), count=20, shift=apply_false_color)


@pytest.fixture(scope="session")
def adapted(tmp_path_factory, shot):
    """A briefly adapted bundle with both graphs. Read only."""
    out = tmp_path_factory.mktemp("bundle") / "adapted"
    api.adapt(shot, model="digits", out=out, prune="rewind", device="cpu", **QUICK)
    api.export(model=out, device="cpu")
    return out


@pytest.fixture(scope="session")
def exported(tmp_path_factory, adapted):
    """That bundle, with its classifier in every precision. Read only."""
    out = shutil.copytree(adapted, tmp_path_factory.mktemp("bundle") / "exported")
    for precision in ("fp16", "int8"):
        api.export(model=out, precision=precision, device="cpu")
    return out


@pytest.fixture
def bundle(adapted, tmp_path):
    """A copy of that bundle, to damage."""
    return shutil.copytree(adapted, tmp_path / "bundle")
