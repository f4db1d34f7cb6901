"""The generator engine's cache and verification. ONNX Runtime on the CPU is the mock engine."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from sista_edge import api
from sista_edge.commands.backend_selection import compile_sampler
from sista_edge.errors import BackendError
from sista_edge.export.onnx_export import export_pruning_graph, export_twins_graph
from sista_edge.export.tensorrt import engine_cache, generator_engine
from sista_edge.export.tensorrt.generator_engine import (
    get_generator_cache_entry,
    has_generator_engine,
    load_engine_sampler,
    open_generator_engine,
)
from sista_edge.export.verification import bundle as bundle_verification
from sista_edge.export.verification import generator as generator_verification
from sista_edge.kernels.hardware.gpus import Gpu
from sista_edge.options import Backend, ExecutionConfig, Precision, PruneMode
from sista_edge.progress import SILENT
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.infer import compiled_sampler
from sista_edge.runtime.infer.onnx_runner import OnnxSession
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.system import devices
from sista_edge.runtime.system.torch_config import CPU
from tests.export.samplers import SPEC, create_random_generator, create_random_sampler

GPU = Gpu(0, "Mock GPU", "sm_87", 8 << 30)


class MockEngine(OnnxSession):
    backend = Backend.TENSORRT

    def __init__(self, content, gpu):
        super().__init__(content, "The mock engine")


@pytest.fixture(autouse=True)
def tensorrt(monkeypatch):
    """A mock library that records the name of each build and the precision of each generator export."""
    library = SimpleNamespace(__name__="tensorrt", __version__="10.3.0", builds=[], exports=[])

    def export_standard_twins(spec, pruning, backend, precision):
        library.exports.append(precision)
        return export_twins_graph(spec, pruning, Backend.ONNXRUNTIME, precision)

    def export_standard_pruning(percentile, inputs, backend):
        return export_pruning_graph(percentile, inputs, Backend.ONNXRUNTIME)

    def build_engine(graph, name, *_):
        library.builds.append(name)
        return graph

    monkeypatch.setattr(generator_engine, "export_twins_graph", export_standard_twins)
    monkeypatch.setattr(generator_verification, "export_pruning_graph", export_standard_pruning)
    monkeypatch.setattr(generator_engine, "build_engine", build_engine)
    monkeypatch.setattr(generator_engine, "load_engine", MockEngine)
    monkeypatch.setattr(engine_cache, "load_tensorrt", lambda: library)
    monkeypatch.setattr(devices, "find_gpu", lambda device: GPU)
    return library


def compile_on_backend(sampler, backend, precision=Precision.AUTO):
    return compile_sampler(sampler, ExecutionConfig(backend, precision=precision), SILENT)


def get_engine_path(sampler):
    return get_generator_cache_entry(sampler, Precision.FP16, GPU).file


def test_engine_is_built_once_per_graph_and_preserves_rng_state(tensorrt):
    for mode in (PruneMode.REWIND, PruneMode.REWIND, PruneMode.ZERO):
        sampler = create_random_sampler(mode)
        rng_state = torch.get_rng_state()
        assert compile_on_backend(sampler, Backend.TENSORRT).precision is Precision.FP16
        assert torch.equal(rng_state, torch.get_rng_state())
        assert get_engine_path(sampler).is_file()
    assert tensorrt.builds == ["generator", "pruning op"] * 2


def test_kernel_edit_changes_engine_key(monkeypatch, tmp_path):
    sampler = create_random_sampler()
    original_path = get_engine_path(sampler)
    edited_kernel = tmp_path / "prune.cu"
    edited_kernel.write_text("// edited")
    monkeypatch.setattr(generator_engine, "SOURCE_PATH", edited_kernel)
    assert get_engine_path(sampler) != original_path


def test_unwritable_cache_raises_before_build(tensorrt, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SISTA_EDGE_CACHE", str(tmp_path / "file"))
    with pytest.raises(BackendError, match="Set SISTA_EDGE_CACHE"):
        compile_on_backend(create_random_sampler(), Backend.TENSORRT)
    assert tensorrt.builds == []


def test_cache_key_depends_on_graph_and_package_version(monkeypatch):
    sampler = create_random_sampler()
    path = get_engine_path(sampler)

    other_discriminator = replace(SPEC, widths=list(SPEC.widths), residual_discriminator=False)
    same_graph = Sampler(Generator(other_discriminator), Generator(other_discriminator), sampler.pruning)
    assert get_engine_path(same_graph) == path
    assert get_engine_path(create_random_sampler(PruneMode.ZERO)) != path

    monkeypatch.setattr(generator_engine, "__version__", "99.0.0")
    assert get_engine_path(sampler) != path


def test_engine_that_swaps_twins_is_rejected(monkeypatch):
    monkeypatch.setattr(compiled_sampler, "OUTPUT_NAMES", compiled_sampler.OUTPUT_NAMES[::-1])
    sampler = Sampler(create_random_generator(), None, create_random_sampler(PruneMode.ZERO).pruning)
    with pytest.raises(BackendError, match="twins check fails"):
        compile_on_backend(sampler, Backend.TENSORRT)
    assert not has_generator_engine(sampler, Precision.FP16, GPU)


def test_cached_engine_changes_neither_backend_nor_precision():
    sampler = create_random_sampler()
    compile_on_backend(sampler, Backend.TENSORRT, Precision.FP32)
    assert compile_on_backend(sampler, Backend.TENSORRT).precision is Precision.FP16
    assert compile_on_backend(sampler, Backend.AUTO) is sampler
    assert compile_on_backend(sampler, Backend.AUTO, Precision.FP32) is sampler
    assert compile_on_backend(sampler, Backend.AUTO, Precision.FP16).precision is Precision.FP16


def test_verify_checks_cached_engine_and_rejects_failure(tensorrt, monkeypatch):
    monkeypatch.setattr(bundle_verification, "find_gpu", lambda device: GPU)
    monkeypatch.setattr(bundle_verification, "is_cuda", lambda device: True)
    monkeypatch.setattr(bundle_verification, "load_tensorrt", lambda: tensorrt)
    monkeypatch.setattr(bundle_verification.BundleVerifier, "_add_onnxruntime_on_gpu", lambda *_: None)

    def list_engine_checks():
        tensorrt.exports.clear()
        checks = api.verify(model="digits", device="cpu").checks
        return [check for check in checks if check.backend == "tensorrt (cpu)"]

    assert not list_engine_checks()
    assert tensorrt.exports == []

    sampler = load_engine_sampler(Bundle.open("digits"), CPU)
    open_generator_engine(sampler, Precision.FP32, GPU, SILENT)
    checks = list_engine_checks()
    assert {check.subject for check in checks if check.passed} == {"pruning", "twins", "generator"}
    assert has_generator_engine(sampler, Precision.FP32, GPU)

    monkeypatch.setattr(compiled_sampler, "OUTPUT_NAMES", compiled_sampler.OUTPUT_NAMES[::-1])
    assert not all(check.passed for check in list_engine_checks())
    assert not has_generator_engine(sampler, Precision.FP32, GPU)
