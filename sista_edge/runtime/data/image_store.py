"""Sets of decoded images that are read a batch at a time."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from sista_edge.errors import ImageError, SistaError
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.bundle.specs import Preprocessing
from sista_edge.runtime.data.batches import read_images
from sista_edge.runtime.data.tensors import to_tensor


class ImageSet(Protocol):
    """N×3×size×size bytes, such as a tensor or an `ImageStore`."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Tensor | slice, /) -> Tensor: ...


@dataclass(frozen=True)
class ImageSubset:
    images: ImageSet
    indices: Tensor  # into `images`, on the CPU

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, indices: Tensor | slice, /) -> Tensor:
        return self.images[self.indices[indices if isinstance(indices, slice) else indices.cpu()]]


@dataclass(frozen=True)
class LabeledSet:
    images: ImageSet
    labels: Tensor  # class indices, with -1 for an unlabeled image
    sampling_weights: Tensor | None = None  # unnormalized, or None for uniform sampling

    def sample_batch(self, count: int) -> tuple[Tensor, Tensor]:
        """Return `count` images as bytes and their labels, sampled with replacement."""
        if self.sampling_weights is None:
            indices = torch.randint(len(self.images), (count,))
        else:
            indices = torch.multinomial(self.sampling_weights, count, replacement=True)
        return self.images[indices], self.labels[indices]


class ImageStore:
    """Images decoded once into a file. A memory map would count towards the memory of the process."""

    def __init__(self, file: IO[bytes], size: int, device: torch.device) -> None:
        self.file = file
        self.size = size
        self.device = device
        self.digest = hashlib.sha256()
        self.path_indices: list[int] = []  # for each stored image, the index of its path
        self.first_error: ImageError | None = None

    @classmethod
    @contextmanager
    def from_paths(
        cls,
        paths: Sequence[Path],
        preprocessing: Preprocessing,
        directory: Path,
        device: torch.device,
        progress: Progress,
        stage: Stage = Stage.READ_IMAGES,
        *,
        skips_unreadable: bool = False,
    ) -> Iterator[Self]:
        """Decode `paths` into an unlinked file in `directory`, because /tmp may be backed by memory.

        Raise `SistaError` if they do not fit, or `ImageError` if one is unreadable (all, with `skips_unreadable`).
        """
        required_bytes = len(paths) * 3 * preprocessing.size**2
        available_bytes = shutil.disk_usage(directory).free
        if required_bytes > available_bytes:
            raise SistaError(
                f"The decoded images need {required_bytes / 1e9:.1f} GB temporarily, and {directory} has "
                f"{available_bytes / 1e9:.1f} GB free. Put `out` on another disk, or use fewer images."
            )
        with tempfile.TemporaryFile(dir=directory) as file:
            store = cls(file, preprocessing.size, device)
            for index, pixels in enumerate(read_images(paths, preprocessing, stage, progress)):
                if not isinstance(pixels, ImageError):
                    file.write(pixels.data)
                    store.digest.update(pixels.data)
                    store.path_indices.append(index)
                elif skips_unreadable:
                    store.first_error = store.first_error or pixels
                else:
                    raise pixels
            if store.first_error and not store.path_indices:
                raise store.first_error
            file.flush()
            yield store

    def __len__(self) -> int:
        return len(self.path_indices)

    def __getitem__(self, indices: Tensor | slice, /) -> Tensor:
        positions = range(len(self))[indices] if isinstance(indices, slice) else indices.tolist()
        pixels = np.empty((len(positions), self.size, self.size, 3), np.uint8)
        for image, position in zip(pixels, positions, strict=True):
            os.preadv(self.file.fileno(), [image.data], position * image.nbytes)
        return to_tensor(pixels, self.device)
