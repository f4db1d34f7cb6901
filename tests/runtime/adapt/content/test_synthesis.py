import os
from pathlib import Path

import pytest
import torch

from sista_edge.progress import SILENT, Progress
from sista_edge.runtime.adapt.content.classifier_inversion import Synthesis, load_synthesized_images, synthesize_images
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_classifier
from sista_edge.runtime.system.torch_config import CPU

BRIEF = Synthesis(image_count=8, prior_count=2, steps=2, size=32)


@pytest.fixture
def classifier():
    return load_classifier(Bundle.open("digits"), CPU)


def load_images(classifier):
    """Return the images, and whether they were computed."""
    stages = []
    images = load_synthesized_images(classifier, BRIEF, Progress(stages.append))
    return images, bool(stages)


def test_inverted_digits_cover_the_classes_on_a_dark_background(classifier):
    images = synthesize_images(classifier, Synthesis(20, 4, steps=40, size=32), SILENT).float()
    assert len(classifier.predict_labels(images[:20]).unique()) >= 9
    assert images[:20].mean() < 0.75 * images[20:].mean()


def test_cache_hit_returns_the_same_images_and_random_state(classifier):
    state = torch.get_rng_state()
    expected, was_computed = load_images(classifier)
    assert was_computed and torch.equal(torch.get_rng_state(), state)
    actual, was_computed = load_images(classifier)
    assert not was_computed and torch.equal(actual, expected)


def test_other_weights_miss_the_cache(classifier):
    load_images(classifier)
    classifier.network.head.bias[0] += 1
    assert load_images(classifier)[1]


def test_truncated_entry_is_computed_again(classifier):
    expected, _ = load_images(classifier)
    (path,) = Path(os.environ["SISTA_EDGE_CACHE"], "content").iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    actual, was_computed = load_images(classifier)
    assert was_computed and torch.equal(actual, expected)


def test_unwritable_cache_is_not_an_error(classifier, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("SISTA_EDGE_CACHE", "file")
    assert load_images(classifier)[0].shape == (10, 3, 32, 32)
