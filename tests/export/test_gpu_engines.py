"""Engines and ONNX Runtime's CUDA provider, run on a real GPU."""

import shutil

import pytest

from sista_edge import api
from sista_edge.export.tensorrt.generator_engine import open_generator_engine, verify_generator_engine
from sista_edge.options import CUDA_DEVICE, Precision, PruneMode
from sista_edge.progress import SILENT
from sista_edge.runtime.bundle.specs import GanSpec, Pruning
from sista_edge.runtime.data.domain_shifts import apply_false_color
from sista_edge.runtime.infer.onnx_runner import has_cuda_provider
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.system.devices import require_gpu
from tests.helpers import QUICK, write_digits

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("module_cache")]


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def module_cache(cache_directory, monkeypatch):
    """Override the per-test cache of the autouse fixture, so that each engine is built once."""
    monkeypatch.setenv("SISTA_EDGE_CACHE", str(cache_directory))


def assert_accuracy_matches_torch(model, directory, backend, precision):
    target = write_digits(directory / "target", count=30, shift=apply_false_color)
    result = api.eval(target, model=model, backend=backend, precision=precision, device="cuda", batch_size=300)
    assert (result.backend, result.device, result.precision) == (backend, "cuda:0", precision)
    assert result.accuracy >= api.eval(target, model=model, backend="torch", device="cpu").accuracy - 0.01


@pytest.mark.tensorrt
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_export_and_verify_engines(exported, tmp_path, precision):
    model = shutil.copytree(exported, tmp_path / "model")
    files = api.export(model=model, format="tensorrt", precision=precision).files
    assert [file.read_bytes()[1:4] for file in files] == [b"trt"] * 2
    result = api.verify(model=model, backend="tensorrt", precision=precision)
    subjects = {check.subject for check in result.checks if check.backend == "tensorrt (cuda:0)"}
    int8_subjects = {"tensors"} if precision == "int8" else set()
    assert result.passed and subjects == {"logits", "labels", "pruning", "twins", "generator"} | int8_subjects
    assert_accuracy_matches_torch(model, tmp_path, "tensorrt", precision)


@pytest.mark.tensorrt
def test_sample_reuses_engine_of_adapt(shot, cache_directory):
    assert api.adapt(shot, prune="zero", backend="tensorrt", **QUICK).backend == "tensorrt"
    modification_times = {file: file.stat().st_mtime for file in cache_directory.glob("engines/*")}
    assert api.sample(model="adapted", out="samples", count=70, backend="tensorrt").backend == "tensorrt"
    assert modification_times == {file: file.stat().st_mtime for file in cache_directory.glob("engines/*")}


@pytest.mark.tensorrt
def test_config_f_runs_with_the_tiled_kernel():
    source = Generator(GanSpec.create_config_f(256)).requires_grad_(False).cuda()
    gpu = require_gpu(CUDA_DEVICE, "TensorRT")
    sampler = Sampler(source, None, Pruning(PruneMode.REWIND, 20, 6))
    compiled = open_generator_engine(sampler, Precision.FP16, gpu, SILENT)
    assert all(check.passed for check in verify_generator_engine(compiled, gpu))


def test_onnxruntime_on_cuda(exported, tmp_path):
    if not has_cuda_provider():
        pytest.skip("needs onnxruntime-gpu")
    result = api.verify(model=exported, backend="onnxruntime", device="cuda")
    subjects = {check.subject for check in result.checks if check.backend == "onnxruntime (cuda:0)"}
    assert result.passed and subjects == {"logits", "labels", "tensors", "twins", "generator"}
    assert_accuracy_matches_torch(exported, tmp_path, "onnxruntime", "fp16")
