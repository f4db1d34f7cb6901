"""MEMO (Zhang et al., 2022), a baseline that adapts afresh to each test image and keeps nothing."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.transforms import v2

from sista_edge.runtime.data.augmentation import apply_random_convolution
from sista_edge.runtime.data.tensors import to_pixels, to_signed
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.optim.steps import run_step

VIEW_COUNT = 16
LEARNING_RATE = 5e-3  # its authors' for SGD on CIFAR-10

type Augmentation = Callable[[Tensor], Tensor]


def apply_augmix(pixels: Tensor) -> Tensor:
    return torch.stack([v2.AugMix()(image) for image in pixels])


def apply_randconv(pixels: Tensor) -> Tensor:
    images = to_signed(pixels)
    return to_pixels(torch.lerp(images, apply_random_convolution(images), torch.rand(len(images), 1, 1, 1)))


AUGMENTATIONS = {"augmix": apply_augmix, "randconv": apply_randconv}


def predict_labels(source: Classifier, pixels: Tensor, augment: Augmentation) -> Tensor:
    """Label each of `pixels` after one step on the entropy of the mean prediction over its views."""
    classifier = copy.deepcopy(source).requires_grad_(True)
    labels = []
    optimizer = torch.optim.SGD(classifier.parameters(), LEARNING_RATE)
    for image in pixels.split(1):
        classifier.load_state_dict(source.state_dict())
        _, logits = classifier.compute_features_and_logits(augment(image.expand(VIEW_COUNT, -1, -1, -1)))
        run_step(optimizer, torch.special.entr(logits.softmax(1).mean(0) + 1e-12).sum())
        labels.append(classifier.predict_labels(image))
    return torch.cat(labels)
