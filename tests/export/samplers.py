"""Small samplers with random weights."""

import torch

from sista_edge.options import PruneMode
from sista_edge.runtime.bundle.specs import GanSpec, Pruning
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.sampler import Sampler

SPEC = GanSpec.create_tapered(32, 16)


def create_random_generator():
    generator = Generator(SPEC).requires_grad_(False)
    for parameter in generator.parameters():  # constant initial values would hide swapped weights
        parameter += 0.3 * torch.randn_like(parameter)
    return generator


def create_random_sampler(mode=PruneMode.REWIND):
    return Sampler(create_random_generator(), create_random_generator(), Pruning(mode, 30, 3))
