"""Converting between arrays, byte tensors and signed images, which are floats from -1 to 1."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from sista_edge.runtime.data.decoding import Pixels


def to_tensor(pixels: Pixels, device: torch.device) -> Tensor:
    """Convert N×H×W×3 bytes to an N×3×H×W byte tensor on `device`."""
    return torch.tensor(pixels, device=device).permute(0, 3, 1, 2)


def to_array(pixels: Tensor) -> Pixels:
    """Convert an N×3×H×W byte tensor to a contiguous N×H×W×3 array."""
    return pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy()


def concatenate_batches(batches: Iterable[Tensor], row_count: int) -> Tensor:
    """Concatenate `batches` of `row_count` rows in total, with half the peak memory of `torch.cat`."""
    result = None
    offset = 0
    for batch in batches:
        if result is None:
            result = batch.new_empty(row_count, *batch.shape[1:])
        result[offset : offset + len(batch)] = batch
        offset += len(batch)
    assert result is not None
    return result


def split_interleaved(tensor: Tensor, chunk_count: int) -> list[Tensor]:
    """Split `tensor` along dim 0. Chunk i holds rows i, i + `chunk_count`, and so on."""
    return [tensor[index::chunk_count] for index in range(chunk_count)]


def to_signed(pixels: Tensor) -> Tensor:
    """Map 0..255 to -1..1."""
    return pixels / 127.5 - 1


def from_signed(images: Tensor) -> Tensor:
    """Clamp to -1..1 and map to 0..255, without rounding."""
    return (images.clamp(-1, 1) + 1) * 127.5


def to_pixels(images: Tensor, size: int | None = None) -> Tensor:
    """Clamp signed `images`, resize them to `size` if it is given, and round them to bytes."""
    images = resize_images(images.clamp(-1, 1), size or images.shape[-1])
    return ((images + 1) * 127.5).round().to(torch.uint8)


def resize_images(images: Tensor, size: int) -> Tensor:
    """Resize square `images` to `size`×`size`, bilinearly and with antialiasing."""
    if size == images.shape[-1]:
        return images
    return F.interpolate(images, (size, size), mode="bilinear", antialias=True)


def clip_softly(images: Tensor) -> Tensor:
    """Apply a leaky clamp to -1..1, whose slope outside that range is 0.1."""
    return torch.lerp(images, images.clamp(-1, 1), 0.9)
