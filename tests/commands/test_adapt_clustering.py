"""`adapt --target` with `twins-cluster`. No test downloads the reference encoder."""

import pytest
import timm
import torch
from torch import nn

from sista_edge import api
from sista_edge.errors import SistaError
from sista_edge.progress import SILENT, Stage
from sista_edge.runtime.adapt import reference_encoder
from sista_edge.runtime.adapt.learners import LearnerContext
from sista_edge.runtime.adapt.learners.clustering import Clustering
from sista_edge.runtime.adapt.stage import AdaptationInputs
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_classifier, load_generator
from sista_edge.runtime.data.tensors import to_pixels
from sista_edge.runtime.system.torch_config import CPU
from tests.helpers import QUICK, import_random_classifier, read_directory, write_digits

BRIEF = QUICK | {"steps": 1, "device": "cpu", "export": False}


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return import_random_classifier("test_resnet", 48, tmp_path_factory.mktemp("resnet"))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("target"), count=4)


@pytest.fixture
def small_encoder(monkeypatch):
    timm.models._hub.save_for_hf(timm.create_model("test_vit", num_classes=0), "encoder", safe_serialization=True)
    monkeypatch.setattr(reference_encoder, "REFERENCE_ENCODER", "encoder")
    monkeypatch.setattr(reference_encoder, "INPUT_SIZE", 32)


@pytest.mark.usefixtures("small_encoder")
def test_default_for_a_classifier_alone_clusters_and_can_continue(resnet, target):
    stages = set()
    first = api.adapt(target=target, model=resnet, progress=lambda stage, *_: stages.add(stage), **BRIEF)
    assert first.method == "twins-cluster" and not first.notes
    assert {Stage.ADAPT_STATISTICS.value, Stage.FIT_CLUSTERS.value} <= stages
    second = api.adapt(target=target, model=first.out, out="second", **BRIEF)
    before, after = (read_directory(result.out) for result in (first, second))
    assert before["classifier.safetensors"] != after["classifier.safetensors"]
    assert before["source_classifier.safetensors"] == after["source_classifier.safetensors"]


def test_earlier_stages_are_kept_if_the_encoder_cannot_be_downloaded(resnet, target, monkeypatch):
    def fail_download(name):
        raise SistaError(f"Cannot download '{name}'.")

    monkeypatch.setattr(reference_encoder, "read_published", fail_download)
    result = api.adapt(target=target, model=resnet, **BRIEF)
    assert not result.unchanged and "Clustering was skipped" in result.notes[0] and "dinov2" in result.notes[0]


def test_too_few_images_skip_clustering(resnet, labeled):
    assert "needs 32 images, and has 3" in api.adapt(target=labeled / "3", model=resnet, **BRIEF).notes[-1]


def test_clustering_corrects_errors_that_the_encoder_does_not_share(monkeypatch):
    bundle = Bundle.open("digits")
    source = load_classifier(bundle, CPU)
    generator = load_generator(bundle, CPU)
    clean = to_pixels(generator(generator.sample_codes(300)))
    labels = source.predict_labels(clean)
    target = (0.6 * clean + 40 * torch.rand(clean.shape)).byte()
    monkeypatch.setattr(reference_encoder, "load_reference_encoder", nn.Identity)
    monkeypatch.setattr(
        reference_encoder, "encode_images", lambda _, images, __: source.compute_outputs(clean[: len(images)])[0]
    )
    context = LearnerContext(source, None, None, 0, AdaptationInputs(target=target), SILENT)
    adapted = Clustering(epochs=3).adapt_classifier(source, context).classifier
    before, after = ((network.predict_labels(target) == labels).float().mean() for network in (source, adapted))
    assert after > before + 0.1
