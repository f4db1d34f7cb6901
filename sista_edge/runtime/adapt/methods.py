"""The adaptation methods. Each is a list of stages, and docs/methods.md explains their values."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

from torch import Tensor

from sista_edge.options import Choice, MethodName, PruneMode
from sista_edge.runtime.adapt.content import ContentKind, ContentStage
from sista_edge.runtime.adapt.content.generator import GeneratorSampling
from sista_edge.runtime.adapt.learners import Identity, Learner
from sista_edge.runtime.adapt.learners.batch_norm import BatchNormAdaptation
from sista_edge.runtime.adapt.learners.clustering import Clustering
from sista_edge.runtime.adapt.learners.dapl import Dapl
from sista_edge.runtime.adapt.learners.nrc import Nrc
from sista_edge.runtime.adapt.learners.twins import Twins
from sista_edge.runtime.adapt.stage import AdaptationStage, Overrides
from sista_edge.runtime.adapt.style import StyleStage
from sista_edge.runtime.adapt.style.filters import FilterFitting
from sista_edge.runtime.adapt.style.finetuning import Finetuning
from sista_edge.runtime.adapt.style.random_styles import apply_mixed_styles
from sista_edge.runtime.bundle.specs import GanSpec, Pruning
from sista_edge.runtime.data.augmentation import apply_random_style

PRUNING_PERCENTILES = {PruneMode.NONE: 0, PruneMode.ZERO: 50, PruneMode.REWIND: 20}
STAGE_RECORD_KEYS = (
    "inversion",
    "finetuning",
    "learner",
    "shot_statistics",
    "dapl",
    "clustering",
    "synthesis",
    "style_search",
)


class InputKind(Choice):
    SHOT = "shot"
    TARGET = "target"


@dataclass(frozen=True, kw_only=True)
class Method:
    inputs: tuple[InputKind | None, ...]  # the accepted inputs. None means that it needs no image
    content: ContentStage
    style_stages: tuple[StyleStage, ...]
    learners: tuple[Learner, ...]  # the guard validates the result of each
    held_out_count: int
    sample_count: int
    pruning_depth: float  # the fraction of the generator's layers that are never pruned
    prune: PruneMode = PruneMode.NONE
    learns_style: bool = False  # otherwise the style model serves only the guard and the preview
    is_guarded: bool = True
    gate_steps: int = 150
    gate_image_count: int = 160  # per domain

    @property
    def stages(self) -> tuple[AdaptationStage, ...]:
        return (self.content, *self.style_stages, *self.learners)

    @property
    def uses_generator(self) -> bool:
        return self.content.kind is ContentKind.GENERATOR

    @property
    def random_style(self) -> Callable[[Tensor], Tensor]:
        """The random styles that make twins where no shot gives a style."""
        return apply_random_style if self.find_stage(Twins) else apply_mixed_styles

    @property
    def uses_source_labels(self) -> bool:
        return any(learner.uses_source_labels for learner in self.learners)

    @property
    def needs_generator(self) -> bool:
        """Whether the learner's only input is the fine-tuned generator's samples, as in SiSTA."""
        return self.find_stage(Finetuning) is not None and not self.learners[0].uses_style

    @property
    def stored_sample_count(self) -> float:
        return self.learners[0].count_stored_samples(self.sample_count, self.find_stage(Finetuning) is not None)

    @property
    def uses_sampler(self) -> bool:
        """Whether the first learner trains on the generator's samples, which a compiled backend can make."""
        return self.uses_generator and self.stored_sample_count > 0

    def find_stage[StageType: AdaptationStage](self, stage_type: type[StageType]) -> StageType | None:
        return next((stage for stage in self.stages if isinstance(stage, stage_type)), None)

    def get_pruning(self, spec: GanSpec) -> Pruning:
        return Pruning(self.prune, PRUNING_PERCENTILES[self.prune], spec.get_style_index(self.pruning_depth))

    def skip_first_learner(self) -> Self:
        """Return the method that continues from a classifier which has had its first learner already."""
        learners = (Identity(), *self.learners[1:])
        style_stages = self.style_stages[:1]
        return replace(self, style_stages=style_stages, learners=learners, prune=PruneMode.NONE, learns_style=False)

    def with_overrides(self, overrides: Overrides) -> Self:
        """Apply `overrides` to every stage, except that `epochs` is for the last learner that has that option."""
        last = next((learner for learner in reversed(self.learners) if "epochs" in learner.options), None)
        earlier_overrides = replace(overrides, epochs=None)
        learners = (
            learner.with_overrides(overrides if learner is last else earlier_overrides) for learner in self.learners
        )
        return replace(
            self,
            content=self.content.with_overrides(overrides),
            style_stages=tuple(stage.with_overrides(overrides) for stage in self.style_stages),
            learners=tuple(learners),
            gate_steps=overrides.limit_steps(self.gate_steps),
            gate_image_count=overrides.limit_images(self.gate_image_count),
            held_out_count=overrides.limit_images(self.held_out_count),
            sample_count=overrides.samples or self.sample_count,
            prune=overrides.prune or self.prune,
            is_guarded=overrides.guard,
        )

    def to_record(self) -> dict[str, Any]:
        """Return the `settings` of a provenance record."""
        stage_records = {
            stage.record_key: {stage.stored_names.get(name, name): value for name, value in asdict(stage).items()}
            for stage in self.stages
        }
        return {
            "inputs": self.inputs,
            "content": self.content.kind,
            "held_out": self.held_out_count,
            "samples": self.sample_count,
            "prune": self.prune,
            "pruning_depth": self.pruning_depth,
            "learns_style": self.learns_style,
            "guarded": self.is_guarded,
            **{key: stage_records.get(key) for key in STAGE_RECORD_KEYS},
        }


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The settings that depend on the width of the generator."""

    held_out_count: int
    pruning_depth: float
    filter_fitting: FilterFitting
    sista_finetuning: Finetuning
    twins_finetuning: Finetuning
    nrc: Nrc
    twins: Twins
    twin_sample_count: int
    max_label_bits: int  # `twin_sample_count` is per bit of information in a label, up to this many
    replay_sample_count: int


_define_anchored = partial(Finetuning, feature_depths=(0, 1 / 3), annealed=True, momentum=0.5, frozen_depth=3 / 8)
WIDE_PRESET = Preset(  # for generators as wide as the SiSTA paper's, with its values for `sista`
    held_out_count=128,
    pruning_depth=8 / 18,
    filter_fitting=FilterFitting(restarts=1),
    sista_finetuning=Finetuning(steps=300, learning_rate=2e-3, feature_depths=(1 / 8, 3 / 8, 4 / 8, 5 / 8)),
    twins_finetuning=_define_anchored(steps=50, learning_rate=0.01, anchor_count=1),
    nrc=Nrc(epochs=15, learning_rate=1e-3),
    twins=Twins(epochs=10, twin_fraction=0.25),
    twin_sample_count=400,
    max_label_bits=4,
    replay_sample_count=1600,
)
NARROW_PRESET = Preset(
    held_out_count=512,
    pruning_depth=3 / 8,
    filter_fitting=FilterFitting(restarts=3),
    sista_finetuning=Finetuning(steps=200, learning_rate=8e-3, feature_depths=(0, 1 / 3), annealed=True),
    twins_finetuning=_define_anchored(steps=100, learning_rate=0.04, anchor_count=4),
    nrc=Nrc(epochs=8, learning_rate=2e-3),
    twins=Twins(epochs=5, twin_fraction=1.0),
    twin_sample_count=3200,
    max_label_bits=1,
    replay_sample_count=3200,
)


def create_method(name: MethodName, spec: GanSpec | None, class_count: int = 2) -> Method:
    """Return the method `name` for a generator like `spec`, or a wide one if that is None."""
    preset = WIDE_PRESET if spec is None or spec.is_wide else NARROW_PRESET
    twin_count = round(min(preset.max_label_bits, math.log2(class_count)) * preset.twin_sample_count)
    replay_count = preset.replay_sample_count
    random_twins = replace(preset.twins, random_style_count=32, styled_count=0, generated_count=0)
    define = partial(
        Method, content=GeneratorSampling(), held_out_count=preset.held_out_count, pruning_depth=preset.pruning_depth
    )
    fitting = preset.filter_fitting
    define_baseline = partial(define, style_stages=(fitting,), sample_count=1600)
    define_finetuned = partial(define, prune=PruneMode.ZERO, learns_style=True)
    define_twins = partial(define_finetuned, style_stages=(fitting, preset.twins_finetuning), sample_count=twin_count)
    define_sista = partial(define_finetuned, style_stages=(fitting, preset.sista_finetuning), sample_count=1000)
    shot = (InputKind.SHOT,)
    target = (InputKind.TARGET,)
    return {
        MethodName.TWINS: define_twins(inputs=shot, learners=(preset.twins,)),
        MethodName.TWINS_DAPL: define_twins(inputs=target, learners=(preset.twins, Dapl(target_weights=(1, 5)))),
        MethodName.TWINS_CLUSTER: define_twins(inputs=target, learners=(preset.twins, Clustering(epochs=3))),
        MethodName.SISTA: define_sista(inputs=shot, learners=(preset.nrc,)),
        MethodName.NO_SHOT: define_baseline(inputs=(*shot, None), learners=(random_twins,), sample_count=twin_count),
        MethodName.BATCH_NORM: define_baseline(inputs=(*shot, *target), learners=(BatchNormAdaptation(),)),
        MethodName.NRC: define_baseline(inputs=target, learners=(preset.nrc,)),
        MethodName.DAPL: define_baseline(inputs=target, learners=(Identity(), Dapl()), sample_count=replay_count),
    }[name]


def get_default_pruning(spec: GanSpec, mode: PruneMode = PruneMode.ZERO) -> Pruning:
    """Return how the default method prunes a generator of `spec` in `mode`."""
    return replace(create_method(MethodName.TWINS, spec), prune=mode).get_pruning(spec)
