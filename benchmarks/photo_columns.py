"""The columns of the photo benchmark. Each gives a method its input images, and some change the method."""

import copy
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks import corrupt_photos
from benchmarks.photo_tasks import PhotoTask
from sista_edge.options import MethodName
from sista_edge.runtime.adapt.content.dead_leaves import generate_dead_leaves
from sista_edge.runtime.adapt.inputs import InputPaths
from sista_edge.runtime.adapt.learners import Learner, LearnerContext, LearnerOutput
from sista_edge.runtime.adapt.learners.batch_norm import ShotStatistics
from sista_edge.runtime.adapt.methods import Method
from sista_edge.runtime.adapt.stage import AdaptationContext
from sista_edge.runtime.adapt.style import DomainModel, StyleStage
from sista_edge.runtime.data.datasets import Example
from sista_edge.runtime.data.domain_shifts import SHIFTS
from sista_edge.runtime.data.tensors import to_array, to_pixels, to_signed, to_tensor
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.system.torch_config import CPU, use_seed

SHIFT_SIZE = 224
MAJORITY_RATIO = 4  # of the largest class of an imbalanced set to all the others
EMPTY_FRAME_RATIO = 4
EMPTY_SET_SUBJECT_COUNT = 200

type InputSelector = Callable[[PhotoTask, int, Path], InputPaths]  # takes a trial's index and a temporary directory


@dataclass(frozen=True)
class TrueShift(StyleStage):
    """Both a stage and a style model, which applies the function that made the target domain."""

    name: str
    log_zoom = 0.0
    is_identity = False
    operator_names = ()

    def fit_style(self, domain: DomainModel, context: AdaptationContext) -> DomainModel:
        return replace(domain, style=self)

    def apply_style(self, images: Tensor, variation: float = 0.0) -> Tensor:
        return to_signed(self.apply_to_pixels(to_pixels(images)))

    def apply_to_pixels(self, pixels: Tensor) -> Tensor:
        if self.name in SHIFTS:
            shifted = [SHIFTS[self.name](image, np.random.default_rng(0)) for image in to_array(pixels)]
            return to_tensor(np.stack(shifted), CPU)
        size = pixels.shape[-1]
        padded = np.pad(to_array(pixels), [(0, 0), *[(0, SHIFT_SIZE - size)] * 2, (0, 0)], "reflect")
        shifted = [corrupt_photos.apply_shift(self.name, int(torch.randint(2**31, ())), image) for image in padded]
        return to_tensor(np.stack(shifted)[:, :size, :size], CPU)


@dataclass(frozen=True)
class Collapse(Learner):
    """Biases the classifier so that its most frequent label takes nine tenths of the other labels' images."""

    def adapt_classifier(self, start: Classifier, context: LearnerContext) -> LearnerOutput:
        classifier = copy.deepcopy(start)
        _, logits = start.compute_outputs(context.inputs.get_target_images()[:64])
        label = logits.argmax(1).mode().values
        gaps = logits.amax(1) - logits[:, label]
        head = [layer for layer in classifier.network.modules() if isinstance(layer, torch.nn.Linear)][-1]
        head.bias[label] += gaps[gaps > 0].quantile(0.9) if gaps.any() else 10
        return LearnerOutput(classifier)


def select_no_shot(task: PhotoTask, index: int, directory: Path) -> InputPaths:
    return InputPaths()


def select_one_shot(task: PhotoTask, index: int, directory: Path) -> InputPaths:
    return InputPaths(task.shots[index : index + 1])


def select_five_shots(task: PhotoTask, index: int, directory: Path) -> InputPaths:
    return InputPaths(task.shots[5 * index : 5 * index + 5])


def select_source_shot(task: PhotoTask, index: int, directory: Path) -> InputPaths:
    return InputPaths(task.source_shots[index : index + 1])


def write_unrelated_shot(task: PhotoTask, index: int, directory: Path) -> InputPaths:
    """Write a pattern of random shapes in inverted, saturated colors."""
    with use_seed(index, CPU):
        pixels = to_array(to_pixels(-3 * generate_dead_leaves(1, SHIFT_SIZE, CPU)))[0]
    Image.fromarray(pixels).save(directory / "shot.png")
    return InputPaths((directory / "shot.png",))


def write_blank_shot(task: PhotoTask, index: int, directory: Path) -> InputPaths:
    """Write a frame with a gradient and noise. `adapt` refuses a uniform one before the guard runs."""
    return InputPaths((_write_empty_frame(directory / "shot.png", np.random.default_rng(index)),))


def copy_target_set(task: PhotoTask, index: int, directory: Path) -> InputPaths:
    return _copy_examples(task.target_set, directory)


def copy_imbalanced_set(task: PhotoTask, index: int, directory: Path) -> InputPaths:
    return _copy_examples(make_imbalanced(task.target_set, task), directory)


def write_mostly_empty_set(task: PhotoTask, index: int, directory: Path) -> InputPaths:
    rng = np.random.default_rng(index)
    for frame_index in range(EMPTY_FRAME_RATIO * EMPTY_SET_SUBJECT_COUNT):
        _write_empty_frame(directory / f"empty-{frame_index}.png", rng)
    return _copy_examples(task.target_set[:EMPTY_SET_SUBJECT_COUNT], directory)


def make_imbalanced(examples: Sequence[Example], task: PhotoTask) -> tuple[Example, ...]:
    """Thin all classes of `examples` but the one that is the most common in the target set of `task`."""
    majority_label = Counter(example.label for example in task.target_set).most_common(1)[0][0]
    majority = [example for example in examples if example.label == majority_label]
    others = [example for example in examples if example.label != majority_label]
    return (*majority, *others[: len(majority) // MAJORITY_RATIO])


def _copy_examples(examples: Sequence[Example], directory: Path) -> InputPaths:
    for index, example in enumerate(examples):
        shutil.copy(example.path, directory / f"{index:04d}{example.path.suffix}")
    return InputPaths(target=directory)


def _write_empty_frame(path: Path, rng: np.random.Generator) -> Path:
    frame = np.linspace(150, 190, 64)[:, None, None] + rng.normal(0, 3, (64, 64, 3))
    Image.fromarray(frame.astype(np.uint8)).save(path)
    return path


def use_true_shift(method: Method, task: PhotoTask) -> Method:
    return replace(remove_statistics(method, task), style_stages=(TrueShift(task.shift),))


def remove_statistics(method: Method, task: PhotoTask) -> Method:
    return replace(method, learners=tuple(stage for stage in method.learners if not isinstance(stage, ShotStatistics)))


def use_collapse(method: Method, task: PhotoTask) -> Method:
    return replace(method, learners=(Collapse(),))


@dataclass(frozen=True)
class Column:
    select_inputs: InputSelector | None  # None for no adaptation
    method: MethodName | None = None  # None for the default
    edit_method: Callable[[Method, PhotoTask], Method] = lambda method, task: method
    is_repeated: bool = False  # with other shots

    @property
    def is_imbalanced(self) -> bool:
        return self.select_inputs is copy_imbalanced_set

    def applies_to(self, task: PhotoTask) -> bool:
        uses_target_set = self.select_inputs in (copy_target_set, copy_imbalanced_set, write_mostly_empty_set)
        return (
            (bool(task.target_set) or not uses_target_set)
            and (bool(task.shift) or self.edit_method is not use_true_shift)
            and (task.has_batch_norm or self.method is not MethodName.BATCH_NORM)
        )


COLUMNS = {
    "source": Column(None),
    "noshot": Column(select_no_shot, MethodName.NO_SHOT),
    "bn": Column(select_one_shot, MethodName.BATCH_NORM),
    "memo": Column(None),
    "one-shot": Column(select_one_shot, is_repeated=True),
    "no-statistics": Column(select_one_shot, edit_method=remove_statistics),
    "five-shots": Column(select_five_shots),
    "true-shift": Column(select_one_shot, edit_method=use_true_shift),
    "set": Column(copy_target_set),
    "set-bn": Column(copy_target_set, MethodName.BATCH_NORM),
    "set-nrc": Column(copy_target_set, MethodName.NRC),
    # These test the guard.
    "source-shot": Column(select_source_shot, is_repeated=True),
    "unrelated-shot": Column(write_unrelated_shot),
    "blank-shot": Column(write_blank_shot),
    "imbalanced": Column(copy_imbalanced_set),
    "imbalanced-bn": Column(copy_imbalanced_set, MethodName.BATCH_NORM),
    "imbalanced-nrc": Column(copy_imbalanced_set, MethodName.NRC),
    "empty-frames": Column(write_mostly_empty_set),
    "collapsed": Column(copy_target_set, MethodName.BATCH_NORM, use_collapse),
}
