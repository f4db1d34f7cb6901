"""Percentile pruning inside the generator."""

import pytest
import torch

from sista_edge.runtime.bundle.specs import GanSpec, Pruning
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.sampler import Sampler


@pytest.fixture
def generators():
    spec = GanSpec.create_tapered(32, 16)
    return Generator(spec).requires_grad_(False), Generator(spec).requires_grad_(False)


@pytest.mark.parametrize("mode", ["zero", "rewind"])
def test_only_gated_images_and_late_layers_are_pruned(generators, mode):
    sampler = Sampler(*generators, Pruning(mode, 50, 4))
    latents = sampler.sample_latents(3)
    gates = torch.zeros(3, 7, dtype=torch.bool)
    gates[1, 3] = True
    gates[2, 4] = True
    is_changed = (sampler(latents, gates) != Sampler(*generators)(latents, gates)).flatten(1).any(1)
    assert is_changed.tolist() == [False, False, True]


def test_rewinding_to_the_same_generator_changes_nothing(generators):
    """This holds only if both passes share the latent, the noise and the layer."""
    generator = generators[0]
    for layer in generator.layers:
        layer.noise_strength.fill_(1)
    sampler = Sampler(generator, generator, Pruning("rewind", 80, 0))
    inputs = sampler.sample_latents(2), torch.ones(2, 7, dtype=torch.bool), generator.sample_noise(2)
    assert torch.equal(sampler(*inputs), Sampler(generator)(*inputs))
