"""A self-supervised network whose features find similar images in a domain on which the classifier fails."""

import timm
import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from sista_edge.progress import Progress, Stage
from sista_edge.runtime.data.image_store import ImageSet
from sista_edge.runtime.data.tensors import resize_images
from sista_edge.runtime.importers.hub import read_published

REFERENCE_ENCODER = "vit_small_patch14_dinov2.lvd142m"  # Oquab et al. (2023), under the Apache 2.0 license
INPUT_SIZE = 126  # 9×9 patches
BATCH_SIZE = 16


def load_reference_encoder() -> nn.Module:
    """Return the encoder, which is downloaded once. Raise `SistaError` if that fails."""
    published = read_published(REFERENCE_ENCODER)
    overlay = {"state_dict": published.entries, "num_classes": 0}  # timm resamples its position embeddings
    encoder = timm.create_model(
        published.architecture, pretrained=True, pretrained_cfg_overlay=overlay, img_size=INPUT_SIZE, num_classes=0
    )
    return encoder.eval()


@torch.no_grad()
def encode_images(encoder: nn.Module, images: ImageSet, progress: Progress) -> Tensor:
    """Return the N×D features of `images`, which are bytes."""
    device = images[:1].device
    encoder.to(device)
    mean, std = 255 * torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD], device=device)[..., None, None]
    features = []
    for start in progress.track_range(Stage.ENCODE_TARGET_IMAGES, len(images), step=BATCH_SIZE):
        pixels = resize_images(images[start : start + BATCH_SIZE].float(), INPUT_SIZE)
        features.append(encoder((pixels - mean) / std))
    return torch.cat(features)
