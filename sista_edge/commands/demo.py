"""The `demo` command."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from sista_edge.commands import evaluate
from sista_edge.commands.adapt import adapt
from sista_edge.options import PathLike, check_range
from sista_edge.progress import ProgressCallback
from sista_edge.runtime.bundle.storage import BUILT_IN
from sista_edge.runtime.data.pen_digits import write_false_color_digits
from sista_edge.runtime.system.atomic_io import check_new_path, stage_directory

IMAGES_PER_CLASS = 50


@dataclass(frozen=True)
class DemoResult:
    before: float  # accuracy, from 0 to 1
    after: float
    images: int
    out: Path | None
    device: str
    seconds: float  # of the adaptation


def demo(
    *, out: PathLike | None = None, seed: int = 0, device: str = "auto", progress: ProgressCallback | None = None
) -> DemoResult:
    """Adapt the built-in `digits` bundle to one false-colour digit, and evaluate it before and after.

    `out` is a directory to create for the shot, the labeled set and the adapted bundle, which are otherwise deleted.
    `seed` determines the digits and the adaptation. `device` and `progress` are as in `adapt`.
    """
    check_range("seed", seed, 0, 2**63 - 1)
    out = None if out is None else Path(out)
    if out:
        check_new_path(out)
    with stage_directory(out) if out else tempfile.TemporaryDirectory() as directory:
        shot = Path(directory, "shot.png")
        dataset = Path(directory, "target")
        bundle = Path(directory, "adapted")
        write_false_color_digits(shot, dataset, IMAGES_PER_CLASS, seed)
        before = evaluate.eval(dataset, model=BUILT_IN, device=device)
        adaptation = adapt(shot, model=BUILT_IN, out=bundle, seed=seed, device=device, progress=progress)
        after = evaluate.eval(dataset, model=bundle, device=device)
    return DemoResult(before.accuracy, after.accuracy, after.images, out, adaptation.device, adaptation.seconds)
