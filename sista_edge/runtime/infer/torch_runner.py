"""The classifier on PyTorch."""

from typing import Self

import torch

from sista_edge.options import Backend, Device, Precision
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_classifier
from sista_edge.runtime.data.decoding import Pixels
from sista_edge.runtime.data.tensors import to_tensor
from sista_edge.runtime.infer.runner import Logits
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.system.torch_config import to_torch_device


class TorchRunner:
    backend = Backend.TORCH
    precision = Precision.FP32

    def __init__(self, classifier: Classifier) -> None:
        self.classifier = classifier
        self.spec = classifier.spec
        self.device = str(classifier.mean.device)

    @classmethod
    def from_bundle(cls, bundle: Bundle, device: Device) -> Self:
        return cls(load_classifier(bundle, to_torch_device(device)))

    @torch.inference_mode()
    def compute_logits(self, pixels: Pixels) -> Logits:
        return self.classifier(to_tensor(pixels, self.classifier.mean.device)).cpu().numpy()
