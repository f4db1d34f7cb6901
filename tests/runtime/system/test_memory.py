from pathlib import Path

import pytest
import safetensors.torch
import torch

from sista_edge import api
from sista_edge.errors import SistaError
from sista_edge.runtime.adapt import memory_estimate
from sista_edge.runtime.adapt.style import finetuning
from sista_edge.runtime.bundle.specs import GanSpec
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.system import device_memory, host_memory
from sista_edge.runtime.system.torch_config import CPU
from tests.helpers import QUICK


@pytest.mark.parametrize(
    ("line", "directory", "files"),
    [
        ("0::/box/app", "box", {"memory.max": "5000", "memory.stat": "file 9\nanon 2000\nanon_thp 7"}),
        ("4:memory:/app", "memory", {"memory.limit_in_bytes": "5000", "memory.stat": "total_rss 2000"}),
    ],
)
def test_available_memory_respects_cgroup_limit(monkeypatch, line, directory, files):
    Path(directory).mkdir()
    Path("cgroup").write_text(line)
    for name, text in files.items():
        Path(directory, name).write_text(text)
    monkeypatch.setattr(host_memory, "CGROUP_ROOT", Path())
    monkeypatch.setattr(host_memory, "CGROUP_MEMBERSHIP", Path("cgroup"))
    assert device_memory.get_available_bytes(CPU) == 3000


def test_adapt_rejects_oversized_job_before_first_stage(monkeypatch, shot):
    stages = []
    monkeypatch.setattr(memory_estimate, "get_available_bytes", lambda device: 500_000_000)
    with pytest.raises(SistaError, match=r"GB of memory, and 0\.5 GB is free.*fewer `samples`"):
        api.adapt(shot, samples=100_000, progress=lambda stage, *_: stages.append(stage))
    assert len(stages) == 1 and stages[0].startswith("Loading")
    assert api.adapt(shot, **QUICK).verified


def test_batch_split_under_low_memory_gives_same_weights(monkeypatch, shot):
    def adapt_weights(out):
        api.adapt(shot, out=out, export=False, device="cpu", **QUICK)
        return safetensors.torch.load_file(f"{out}/classifier.safetensors")

    expected = adapt_weights("unsplit")
    batch_sizes = set()
    original = Classifier.compute_features_and_logits

    def record_batch_size(self, pixels):
        if torch.is_grad_enabled():
            batch_sizes.add(len(pixels))
        return original(self, pixels)

    monkeypatch.setattr(Classifier, "compute_features_and_logits", record_batch_size)
    monkeypatch.setattr(device_memory, "MAX_HOST_ACTIVATION_BYTES", 8_000_000)
    actual = adapt_weights("split")
    assert batch_sizes == {11}
    assert all((actual[key] - expected[key]).float().abs().mean() < 1e-5 for key in expected)


def test_finetuning_result_is_independent_of_batch_size(monkeypatch, shot):
    finetune = finetuning.finetune_generator
    results = []

    def finetune_with_each_batch_size(*arguments):
        for batch_size in (1, 64):
            monkeypatch.setattr(GanSpec, "batch_size", batch_size)
            torch.manual_seed(0)
            results.append(finetune(*arguments))
        return results[0]

    monkeypatch.setattr(finetuning, "finetune_generator", finetune_with_each_batch_size)
    api.adapt(shot, export=False, device="cpu", **QUICK)
    codes = results[0].sample_codes(4)
    assert (results[0](codes) - results[1](codes)).abs().mean() < 1e-3
