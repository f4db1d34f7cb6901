"""The split of the examples into a training set and a held-out set."""

import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sista_edge.errors import SistaError
from sista_edge.runtime.data.datasets import Example, check_classes, has_class_labels, read_examples
from sista_edge.runtime.data.directories import list_images

HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT_COUNT = 2000
MAX_UNLABELED_COUNT = 10_000_000


class DataSplit(NamedTuple):
    training_examples: list[Example]
    held_out_examples: list[Example]
    class_counts: Counter[str]  # of all the examples, or empty if they are unlabeled


def split_examples(examples: Sequence[Example]) -> DataSplit:
    """Hold out `HELD_OUT_FRACTION` of `examples`, stratified by class and independent of the run's seed.

    The only example of a class is never held out.
    """
    class_counts = Counter(example.label for example in examples)
    held_out_count = min(MAX_HELD_OUT_COUNT, int(HELD_OUT_FRACTION * len(examples)))
    indices = list(range(len(examples)))
    random.Random(0).shuffle(indices)
    indices.sort(key=lambda index: examples[index].label)
    # The midpoints of `held_out_count` equal intervals of the class-sorted indices.
    candidates = (indices[(2 * i + 1) * len(indices) // (2 * held_out_count)] for i in range(held_out_count))
    held_out_indices = {index for index in candidates if class_counts[examples[index].label] > 1}
    training_examples = [example for index, example in enumerate(examples) if index not in held_out_indices]
    return DataSplit(training_examples, [examples[index] for index in sorted(held_out_indices)], class_counts)


def read_training_split(data: Path) -> DataSplit:
    """Split the labeled set `data` for a new classifier."""
    split = split_examples(list(read_examples(data)))
    if len(split.class_counts) < 2:
        raise SistaError(f"{data} has only the class '{min(split.class_counts)}'. Training needs two or more.")
    return split


def read_evaluation_split(data: Path, classes: Sequence[str]) -> DataSplit:
    """Split `data` for a reused classifier with `classes`. Labels are optional, because a GAN needs none.

    Only the GAN is trained, so the held-out examples are also training examples.
    """
    if not has_class_labels(data, classes):
        paths = list_images([data], MAX_UNLABELED_COUNT, "Use a subset.")
        return DataSplit([Example(path, "") for path in paths], held_out_examples=[], class_counts=Counter())
    examples = list(read_examples(data, classes))
    split = split_examples(examples)
    check_classes(data, split.class_counts, classes)
    return split._replace(training_examples=examples)
