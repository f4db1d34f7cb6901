import pytest
import torch
from torch import nn

from sista_edge.runtime.adapt.learners.twin_labels import downscale_classifier
from sista_edge.runtime.bundle.specs import ClassifierSpec, Preprocessing
from sista_edge.runtime.models.classifier import Classifier


class DetailDetector(nn.Module):
    """Class 1 is an image whose adjacent pixels differ by more than `threshold` on average."""

    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, images):
        return self.forward_head(self.forward_features(images))

    def forward_features(self, images):
        return images.diff().abs().mean((1, 2, 3))

    def forward_head(self, details, pre_logits=False):
        return torch.stack([torch.full_like(details, self.threshold), details], 1)


def create_detail_classifier(size, threshold):
    preprocessing = Preprocessing(size, mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))
    classifier = Classifier(ClassifierSpec("test_resnet", ("smooth", "rough"), preprocessing))
    classifier.network = DetailDetector(threshold)
    return classifier


def create_noise(size):
    return torch.randint(256, (4, 3, size, size), dtype=torch.uint8)


@pytest.mark.parametrize(("size", "crop_size", "expected"), [(224, 128, 160), (384, 128, 192), (224, 224, None)])
def test_network_size_is_near_the_crop_size(size, crop_size, expected):
    classifier = create_detail_classifier(size, threshold=0.01)
    assert downscale_classifier(classifier, create_noise(size), crop_size).spec.network_size == expected


def test_labels_that_depend_on_fine_detail_keep_the_input_size():
    classifier = create_detail_classifier(224, threshold=0.3)  # uniform noise has a mean difference of 1/3
    assert downscale_classifier(classifier, create_noise(224), 128) is classifier
