"""A bounded random sample of the user's source images as a content source."""

import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from sista_edge.errors import SistaError
from sista_edge.runtime.adapt.content import ContentKind, ContentStage, ImageContent
from sista_edge.runtime.adapt.stage import AdaptationContext
from sista_edge.runtime.data.datasets import read_examples
from sista_edge.runtime.data.directories import DirectoryWalker, is_user_image, walk_directory
from sista_edge.runtime.data.image_store import ImageSubset

MIN_IMAGES_PER_HELD_OUT = 4


@dataclass(frozen=True)
class SourceImages(ContentStage):
    kind = ContentKind.SOURCE_DATA

    def create_content(self, held_out_count: int, context: AdaptationContext) -> ImageContent:
        images = context.inputs.source_images
        assert images is not None
        held_out = images[:held_out_count]
        # The held-out images are excluded from training only if the set is several times as large.
        if len(images) >= MIN_IMAGES_PER_HELD_OUT * held_out_count:
            images = ImageSubset(images, torch.arange(held_out_count, len(images)))
        return ImageContent(images, held_out, replay_count=len(images))


def sample_image_paths(source_data: Path, count: int) -> list[Path]:
    """Return up to `count` image paths from a directory tree or a CSV, in a fixed pseudo-random order.

    Subdirectories contribute equally, and only those that contribute are listed. Raise `SistaError` if
    `source_data` does not exist, or is a file that is not a labeled set.
    """
    rng = random.Random(0)
    if source_data.is_dir():
        return list(islice(walk_directory(source_data, partial(_visit_at_random, rng)), count))
    if not source_data.exists():
        raise SistaError(f"{source_data} does not exist. Pass a directory of source images as `source_data`.")
    paths = [example.path for example in read_examples(source_data)]
    return rng.sample(paths, min(count, len(paths)))


def _visit_at_random(
    rng: random.Random, directory: Path, entries: list[tuple[str, bool]], walk_subdirectory: DirectoryWalker
) -> Iterator[Path]:
    """Yield one image from each entry in random order, then from the subdirectories in round-robin order."""
    subdirectories: deque[Iterator[Path]] = deque()
    while entries or subdirectories:
        if not entries:
            iterator = subdirectories.popleft()
        else:
            # Swap and pop take constant time, so that a large directory is not shuffled whole.
            index = rng.randrange(len(entries))
            entries[index], entries[-1] = entries[-1], entries[index]
            name, is_directory = entries.pop()
            path = directory / name
            if not is_directory:
                if is_user_image(path):
                    yield path
                continue
            iterator = walk_subdirectory(path)
        if (image_path := next(iterator, None)) is not None:
            yield image_path
            subdirectories.append(iterator)
