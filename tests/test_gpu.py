"""Every command on a CUDA device."""

import pytest
import torch

from sista_edge import api
from sista_edge.options import PruneMode
from sista_edge.runtime.bundle.specs import GanSpec, Pruning
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.train import checkpointing
from tests.helpers import QUICK, TINY_TRAINING, import_random_classifier, interrupt_at
from tests.runtime.importers.checkpoints import generate_tiny_networks, save_nvidia

pytestmark = pytest.mark.gpu


def test_demo_uses_gpu_and_improves_accuracy():
    result = api.demo()
    assert result.device.startswith("cuda")
    assert result.after >= result.before + 0.15


@pytest.mark.parametrize("prune", ["none", "zero", "rewind"])
def test_adapt_export_verify_and_sample(shot, prune):
    api.adapt(shot, prune=prune, device="cuda", **QUICK)
    api.export(model="adapted", device="cuda")
    result = api.verify(model="adapted", device="cuda")
    assert result.passed and "torch (cuda:0)" in {check.backend for check in result.checks}
    assert api.verify(model="adapted", device="cpu").passed
    assert api.sample(model="adapted", out="samples", count=5, device="cuda").images == 5


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
@pytest.mark.parametrize("has_source_data", [False, True])
def test_adapt_without_generator(shot, labeled, tmp_path, architecture, has_source_data):
    model = import_random_classifier(architecture, 160, tmp_path)
    source_data = labeled if has_source_data else None
    result = api.adapt(shot, model=model, source_data=source_data, device="cuda", **QUICK)
    assert result.verified and result.device.startswith("cuda")


def test_eval_matches_cpu(labeled):
    on_gpu, on_cpu = (api.eval(labeled, model="digits", device=device) for device in ("cuda", "cpu"))
    assert on_gpu.device.startswith("cuda") and on_gpu.accuracy == on_cpu.accuracy


def test_train_resumes(labeled, monkeypatch):
    monkeypatch.setattr(checkpointing, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        api.train(labeled, out="source", progress=interrupt_at("Generator", 2), **TINY_TRAINING)
    assert api.train(labeled, out="source", **TINY_TRAINING).device.startswith("cuda")
    assert api.verify(model="source").passed


def test_config_f_samples_match_cpu():
    source, target = (Generator(GanSpec.create_config_f(256)).requires_grad_(False) for _ in range(2))
    sampler = Sampler(source, target, Pruning(PruneMode.REWIND, 20, 6))
    latents = sampler.sample_latents(2)
    gates = sampler.sample_gates(2)
    expected = sampler(latents, gates)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = sampler.cuda()(latents.cuda(), gates.cuda()).cpu()
    assert (actual - expected).abs().mean() < 0.02 * expected.abs().mean()


def test_train_and_adapt_with_conditional_generator_and_resnet(labeled, shot):
    generator = save_nvidia(generate_tiny_networks("ada-cifar-32"), "network.pkl")
    api.train(labeled, out="source", generator=generator, classifier="resnet18", effort=0.002)
    assert api.adapt(shot, model="source", device="cuda", **QUICK).verified
