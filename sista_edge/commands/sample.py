"""The `sample` command."""

from dataclasses import dataclass
from pathlib import Path

import torch

from sista_edge import options
from sista_edge.commands.backend_selection import compile_sampler, resolve_sampling_device, resolve_torch_precision
from sista_edge.errors import UsageError
from sista_edge.options import ExecutionConfig, PathLike, Precision, PruneMode, check_range, get_model_name
from sista_edge.progress import Progress, ProgressCallback
from sista_edge.runtime.adapt.methods import get_default_pruning
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_sampler
from sista_edge.runtime.infer.sampling import MAX_SAMPLE_COUNT, read_latents, write_numbered_images
from sista_edge.runtime.models.sampler import generate_batches
from sista_edge.runtime.system.atomic_io import check_new_path, stage_directory
from sista_edge.runtime.system.torch_config import use_seed

DEFAULT_COUNT = 64


@dataclass(frozen=True)
class SamplingResult:
    out: Path
    images: int
    generator: str  # "target" for an adapted bundle, else "source"
    prune: str
    device: str
    backend: str
    precision: Precision


def sample(
    *,
    model: PathLike | None = None,
    out: PathLike,
    count: int | None = None,
    latents: PathLike | None = None,
    condition: int | None = None,
    prune: str | None = None,
    seed: int = 0,
    backend: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> SamplingResult:
    """Write numbered PNG files from the generator of `model` to the new directory `out`.

    `prune` defaults to the pruning of the bundle's adaptation.
    """
    config = ExecutionConfig.parse(backend, device, precision, options.SAMPLING_PRECISIONS)
    if count is not None and latents is not None:
        raise UsageError("Pass `count` or `latents`, not both.")
    check_range("count", count, 1, MAX_SAMPLE_COUNT)
    bundle = Bundle.open(get_model_name(model))
    spec = bundle.gan
    pruning = None if prune is None else get_default_pruning(spec, PruneMode.parse("prune", prune))
    if condition is not None and not spec.classes:
        raise UsageError("`condition` has no effect: this generator is not class-conditional.")
    check_range("condition", condition, 0, spec.classes - 1)
    file_latents = None if latents is None else read_latents(Path(latents), spec)
    output_directory = Path(out)
    check_new_path(output_directory)
    torch_device = resolve_sampling_device(config)
    reporter = Progress.from_callback(progress)

    with use_seed(seed, torch_device), stage_directory(output_directory) as staging_directory:
        sampler = load_sampler(bundle, torch_device, pruning, resolve_torch_precision(config, torch_device))
        z = sampler.sample_latents(count or DEFAULT_COUNT) if file_latents is None else file_latents.to(torch_device)
        if condition is not None:
            z[:, spec.latent_size :] = torch.arange(spec.classes) == condition  # one-hot
        sampler = compile_sampler(sampler, config, reporter)
        batches = generate_batches(sampler, z, spec.size, reporter, stored_noise=file_latents is not None)
        write_numbered_images(batches, staging_directory)
    generator = "target" if bundle.manifest.pruning else "source"
    return SamplingResult(
        output_directory, len(z), generator, sampler.pruning.mode, str(torch_device), sampler.backend, sampler.precision
    )
