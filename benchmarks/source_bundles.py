"""The accuracy benchmarks' source bundles, trained once and cached."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.datasets import LabeledArrays, load_digits, load_faces
from benchmarks.folders import write_class_directories
from sista_edge import api

FIRST_ATTRIBUTE = "Smiling"
FACE_EFFORT = 2
DIGIT_EFFORT = 0.5
RESNET_EPOCHS = 3
RESNET_BATCH_SIZE = 32


def ensure_face_bundle(celeba: Path, attribute: str, cache_directory: Path) -> Path:
    """Return the bundle for `attribute`. All attributes share the GAN and encoder of the first."""
    bundle = cache_directory / attribute
    if not bundle.exists():
        generator = (
            None if attribute == FIRST_ATTRIBUTE else ensure_face_bundle(celeba, FIRST_ATTRIBUTE, cache_directory)
        )
        _train_bundle(load_faces(celeba, "train", attribute), bundle, generator=generator, effort=FACE_EFFORT)
    return bundle


def ensure_digit_bundle(digits_directory: Path, name: str, cache_directory: Path) -> Path:
    bundle = cache_directory / name
    if not bundle.exists():
        _train_bundle(load_digits(digits_directory, f"{name.lower()}-train"), bundle, effort=DIGIT_EFFORT)
    return bundle


def train_resnets(pixels: Tensor, labels: Tensor, classes: Sequence[str], bundles: Sequence[Path]) -> None:
    """Fine-tune a ResNet-18 with one head for each column of `labels`, and import each head as one of `bundles`.

    It is a plain timm loop, with mirroring as the only augmentation.
    """
    torch.manual_seed(0)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(bundles) * len(classes))
    mean, std = (255 * torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    steps_per_epoch = len(pixels) // RESNET_BATCH_SIZE
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, RESNET_EPOCHS * steps_per_epoch)
    for _ in range(RESNET_EPOCHS):
        for indices in torch.randperm(len(pixels)).split(RESNET_BATCH_SIZE)[:steps_per_epoch]:
            images = (pixels[indices] - mean) / std
            images = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images, images.flip(3))
            optimizer.zero_grad()
            F.cross_entropy(network(images).view(-1, len(classes)), labels[indices].flatten()).backward()
            optimizer.step()
            schedule.step()
    state = network.state_dict()
    options = {"arch": "resnet18", "classes": classes, "size": pixels.shape[-1], "squash": True}
    for index, bundle in enumerate(bundles):
        head = {key: state[key].chunk(len(bundles))[index].clone() for key in ("fc.weight", "fc.bias")}
        checkpoint = bundle.with_suffix(".pt")
        torch.save(state | head, checkpoint)
        api.import_(classifier=checkpoint, out=bundle, interpolation="bilinear", export=False, force=True, **options)


def _train_bundle(data: LabeledArrays, bundle: Path, **options: Any) -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_class_directories(data.images, data.labels, Path(directory))
        api.train(directory, out=bundle, export=False, **options)
