"""The latents that `sample` reads, and the image files that it writes."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sista_edge.errors import SistaError
from sista_edge.runtime.bundle.specs import GanSpec
from sista_edge.runtime.data.decoding import encode_png
from sista_edge.runtime.data.tensors import to_array

MAX_SAMPLE_COUNT = 1_000_000


def read_latents(path: Path, spec: GanSpec) -> Tensor:
    """Return the .npy array at `path` as an N×`spec.input_size` tensor.

    If the generator is conditional and the array has no class columns, row i gets class i mod `spec.classes`.
    """
    try:
        array = np.atleast_2d(np.lib.format.open_memmap(path, mode="r"))
    except ValueError as error:
        raise SistaError(f"{path} is not a .npy array. Write it with numpy.save.") from error
    row_count = len(array)
    if array.shape[1:] not in ((spec.latent_size,), (spec.input_size,)) or not 1 <= row_count <= MAX_SAMPLE_COUNT:
        expected_shape = f"(1 to {MAX_SAMPLE_COUNT}, {spec.latent_size})"
        raise SistaError(f"{path} has shape {array.shape}; this generator needs {expected_shape}.")
    if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        raise SistaError(f"{path} has values that are not finite numbers. Sample latents from a normal distribution.")
    column_count = array.shape[1]
    latents = torch.zeros(row_count, spec.input_size)
    latents[:, :column_count] = torch.from_numpy(np.array(array, np.float32))
    if column_count < spec.input_size:
        row_indices = torch.arange(row_count)
        latents[row_indices, spec.latent_size + row_indices % spec.classes] = 1
    return latents


def write_numbered_images(batches: Iterable[Tensor], output_directory: Path) -> None:
    """Write the images of `batches`, which are N×3×H×W bytes, as 000000.png, 000001.png and so on."""
    images = (pixels for batch in batches for pixels in to_array(batch))
    for index, pixels in enumerate(images):
        (output_directory / f"{index:06d}.png").write_bytes(encode_png(pixels))
