import copy
from dataclasses import replace

import pytest
import torch

from sista_edge.progress import SILENT
from sista_edge.runtime.adapt.content.dead_leaves import generate_dead_leaves
from sista_edge.runtime.adapt.learners import LearnerContext
from sista_edge.runtime.adapt.learners.batch_norm import average_statistics
from sista_edge.runtime.adapt.learners.downscaling import Downscaling, list_network_sizes
from sista_edge.runtime.adapt.stage import AdaptationInputs
from sista_edge.runtime.bundle.specs import ClassifierSpec, Preprocessing
from sista_edge.runtime.data.tensors import to_pixels
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.input_adapter import InputAdapter
from sista_edge.runtime.system.torch_config import CPU, use_seed


def create_classifier(size):
    return Classifier(ClassifierSpec("test_resnet", ("a", "b"), Preprocessing(size))).requires_grad_(False).eval()


@pytest.fixture(scope="module")
def images():
    with use_seed(0, CPU):
        return generate_dead_leaves(8, 224, CPU)


@pytest.fixture
def source(images):
    """A random network whose running statistics are those of `images`."""
    classifier = create_classifier(224)
    average_statistics(classifier, [to_pixels(images)])
    return classifier


def run_learner(start, source, shots):
    context = LearnerContext(source, None, None, 0, AdaptationInputs(shots=shots.clamp(-1, 1)), SILENT)
    return Downscaling().adapt_classifier(start, context).classifier


def test_noisy_shots_select_a_smaller_size_and_clean_shots_do_not(source, images):
    assert run_learner(source, source, images) is None
    downscaled = run_learner(source, source, images + 0.6 * torch.randn_like(images))
    assert downscaled.spec.network_size in (160, 128)
    assert downscaled.network is not source.network  # a bundle stores both, and cannot store shared tensors


def test_harmful_adapter_is_removed(source, images):
    start = copy.deepcopy(source)
    start.spec = replace(source.spec, adapter_widths=(8, 8))
    start.adapter = InputAdapter((8, 8)).requires_grad_(False)
    start.adapter.equalizer.response *= 8
    result = run_learner(start, source, images + 0.6 * torch.randn_like(images))
    assert result.adapter is None and result.spec.adapter_widths is None


@pytest.mark.parametrize(("size", "expected"), [(224, [160, 128]), (168, [120]), (64, [])])
def test_sizes_have_a_minimum(size, expected):
    assert list_network_sizes(create_classifier(size)) == expected
