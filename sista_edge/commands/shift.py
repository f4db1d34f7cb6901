"""The `shift` command."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sista_edge.options import PathLike, check_range
from sista_edge.progress import Progress, ProgressCallback, Stage
from sista_edge.runtime.data.bit_depth import parse_camera_range
from sista_edge.runtime.data.decoding import decode_image
from sista_edge.runtime.data.directories import require_images
from sista_edge.runtime.data.domain_shifts import parse_domain, write_shifted_image
from sista_edge.runtime.system.atomic_io import check_new_path, stage_directory


@dataclass(frozen=True)
class ShiftResult:
    out: Path
    domain: str
    images: int


def shift(
    source: PathLike,
    *,
    domain: str,
    out: PathLike,
    seed: int = 0,
    camera_range: str | int | None = None,
    progress: ProgressCallback | None = None,
) -> ShiftResult:
    """Copy the image or directory tree `source` to the new directory `out`, in a synthetic domain.

    `domain` is "A", "B", "C", "false-colour", "low-light", "haze" or "noise", and `seed` determines its random values.
    For 16-bit images, `camera_range` is a bit count or the values of black and white, such as "7000-9000".
    `progress` receives the number of images written. If an image is unreadable, `out` is not created.
    """
    domain = parse_domain(domain)
    check_range("seed", seed, 0, 2**63 - 1)
    parsed_range = parse_camera_range(camera_range)
    source = Path(source)
    out = Path(out)
    check_new_path(out)
    paths = list(require_images(source))
    root = source if source.is_dir() else source.parent
    with stage_directory(out) as directory:
        for index in Progress.from_callback(progress).track_range(Stage.SHIFT, len(paths)):
            pixels = np.asarray(decode_image(paths[index], parsed_range))
            write_shifted_image(pixels, directory, paths[index].relative_to(root), domain, seed)
    return ShiftResult(out=out, domain=domain, images=len(paths))
