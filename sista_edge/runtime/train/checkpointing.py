"""Resumable training. In one process on a CPU, a resumed run is bitwise equal to an uninterrupted one.

The file names and state keys are a stored format: a run that an earlier version started must resume.
"""

import json
import pickle
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sista_edge.errors import SistaError
from sista_edge.options import Precision
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.optim.steps import is_finite
from sista_edge.runtime.system.atomic_io import lock_path, replace_atomically, write_durably
from sista_edge.runtime.system.torch_config import DTYPES, get_random_generators
from sista_edge.runtime.train.distributed import DistributedContext

CHECKPOINT_SECONDS = 30.0  # the interval between checkpoints
SAVE_BUDGET_SECONDS = 1.0  # a slower save lengthens the interval in proportion
MAX_FULL_BATCH_IMAGE_SIZE = 256  # above this, a full batch's activations exceed a GPU's memory
LOCAL_BATCH_MULTIPLE = 4  # batch norm and the minibatch standard deviation need several images

# Stored in checkpoint file names and hashed into seeds, so they do not follow the displayed labels.
STAGE_KEYS = {
    Stage.TRAIN_CLASSIFIER: "Classifier",
    Stage.WARM_UP_GENERATOR: "Generator warm-up",
    Stage.TRAIN_GENERATOR: "Generator",
    Stage.TRAIN_ENCODER: "Encoder",
}

type StatefulObjects = Mapping[str, torch.nn.Module | torch.optim.Optimizer]
"""Everything that a stage modifies except the random state, by its key in the checkpoint."""


@dataclass(frozen=True)
class CheckpointedRun:
    """A training run that keeps the latest checkpoint of each stage in `directory`, which only rank 0 accesses."""

    directory: Path
    distributed: DistributedContext
    precision: Precision
    progress: Progress
    effort: float

    @property
    def device(self) -> torch.device:
        return self.distributed.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the GAN's activations. Weights and losses are always float32."""
        return DTYPES[self.precision]

    @property
    def settings_path(self) -> Path:
        return self.directory / "run.settings"

    def scale_step_count(self, step_count: int) -> int:
        return max(1, round(step_count * self.effort))

    def compute_batch_size(self, global_batch_size: int, image_size: int) -> int:
        """Return this rank's batch size, reduced if `image_size` exceeds `MAX_FULL_BATCH_IMAGE_SIZE`."""
        batch_size = min(global_batch_size, global_batch_size * MAX_FULL_BATCH_IMAGE_SIZE // image_size)
        group_count = max(1, batch_size // self.distributed.world_size // LOCAL_BATCH_MULTIPLE)
        return min(batch_size, group_count * LOCAL_BATCH_MULTIPLE)

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Create and lock `directory`. Remove it afterwards, unless the block fails after a checkpoint."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with lock_path(self.directory):
            try:
                yield
                for path in (*self._list_checkpoints(), *self.directory.glob(".*.checkpoint.partial-*")):
                    path.unlink()
            finally:
                if not self._list_checkpoints():
                    self.settings_path.unlink(missing_ok=True)
                    with suppress(OSError):  # the directory contains files of the user
                        self.directory.rmdir()

    def record_settings(self, settings: Mapping[str, Any]) -> None:
        """Store `settings`. Raise `SistaError` if `directory` has checkpoints made with other settings."""
        serialized = json.dumps(settings, sort_keys=True).encode()
        if self._list_checkpoints() and self.settings_path.read_bytes() != serialized:
            raise SistaError(
                f"{self.directory} contains an interrupted run with other data or options. "
                "Repeat that command to resume it, or delete the directory to restart."
            )
        write_durably(self.settings_path, serialized)

    def iterate_steps(self, stage: Stage, step_count: int, objects: StatefulObjects) -> Iterator[int]:
        """Restore `objects` from the checkpoint of `stage`, and yield the indices of the remaining steps.

        A checkpoint is saved every `CHECKPOINT_SECONDS`, and after the last step.
        """
        path = self.directory / f"{STAGE_KEYS[stage].replace(' ', '-')}.checkpoint"
        first_step = self._load_checkpoint(path, objects)
        next_save_time = time.monotonic() + CHECKPOINT_SECONDS
        if not self.distributed.is_main_process:  # each rank must sample different latents and images
            seed = f"{torch.initial_seed()} {self.distributed.rank} {STAGE_KEYS[stage]} {first_step}"
            for generator in get_random_generators(self.device):
                generator.manual_seed(random.Random(seed).getrandbits(63))
        for step in self.progress.track_range(stage, step_count, start=first_step):
            yield step
            now = time.monotonic()
            if self.distributed.is_main_process and (step + 1 == step_count or now > next_save_time):
                self._save_checkpoint(path, objects, completed_steps=step + 1)
                save_seconds = time.monotonic() - now
                next_save_time = now + CHECKPOINT_SECONDS * max(1, save_seconds / SAVE_BUDGET_SECONDS)

    def _list_checkpoints(self) -> list[Path]:
        return list(self.directory.glob("*.checkpoint"))

    def _save_checkpoint(self, path: Path, objects: StatefulObjects, completed_steps: int) -> None:
        if not all(is_finite(item) for item in objects.values() if isinstance(item, torch.nn.Module)):
            raise SistaError(
                f"Training diverged: the weights are not finite after step {completed_steps}. "
                f"Delete {self.directory} and try another `seed` or `width`."
            )
        checkpoint = {
            "done": completed_steps,
            "parts": {key: item.state_dict() for key, item in objects.items()},
            "random": [generator.get_state() for generator in get_random_generators(self.device)],
        }
        with replace_atomically(path) as temporary_path:
            torch.save(checkpoint, temporary_path)

    def _load_checkpoint(self, path: Path, objects: StatefulObjects) -> int:
        """Restore `objects` and the random state. Return the completed steps, or 0 if `path` is absent."""
        checkpoint: Any = None
        with self.distributed.propagate_errors():
            try:
                if self.distributed.is_main_process and path.exists():
                    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
            except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
                raise SistaError(f"The checkpoint {path} is corrupt. Delete its directory to restart.") from error
        checkpoint = self.distributed.broadcast_object(checkpoint)
        if checkpoint is None:
            return 0
        for key, item in objects.items():
            item.load_state_dict(checkpoint["parts"][key])
        # A run may resume on another device type, which has a different number of random generators.
        for generator, state in zip(get_random_generators(self.device), checkpoint["random"], strict=False):
            generator.set_state(state)
        return checkpoint["done"]
