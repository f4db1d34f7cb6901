"""The SiSTA paper's recipe at config-f 256×256 with random weights, in our code and in the plain baseline.

A method does the same work in every implementation, and returns its seconds for one step or image.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import timm
import torch
import torch.nn.functional as F

from benchmarks import baseline
from benchmarks.common import time_call
from sista_edge.kernels.hardware.cpu import has_bf16
from sista_edge.options import Precision, PruneMode
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.adapt.learners.nrc import BATCH_SIZE
from sista_edge.runtime.adapt.methods import PRUNING_PERCENTILES, WIDE_PRESET
from sista_edge.runtime.adapt.style.filters import FilterStyle, StyleFilters
from sista_edge.runtime.adapt.style.finetuning import finetune_generator
from sista_edge.runtime.adapt.style.inversion import InversionResult
from sista_edge.runtime.bundle.specs import GanSpec, Pruning
from sista_edge.runtime.models.discriminator import Discriminator
from sista_edge.runtime.models.generator import Generator, mix_styles
from sista_edge.runtime.models.sampler import Sampler
from sista_edge.runtime.optim.steps import run_step
from sista_edge.runtime.system.host_memory import retain_freed_memory
from sista_edge.runtime.system.profiling import StageRecorder

SPEC = GanSpec.create_config_f(256)
# As in the authors' code at this size.
FEATURE_BLOCKS = (1, 3, 4, 5)
FIRST_MIXED_STYLE = 7
FIRST_PRUNED_LAYER = 9
PRUNED_LAYERS = ((9, 12), (10, 11))  # alternating by image, so each layer is pruned half the time
WARMUP_COUNT = 2
STEP_COUNT = 2
IMAGE_COUNT = 4


def measure_mean_seconds(function: Callable[[int], object], count: int) -> float:
    """Return the mean time of `function(index)` over `count` calls, after the warm-ups."""
    for index in range(WARMUP_COUNT):
        function(index)
    return sum(time_call(partial(function, index)) for index in range(count)) / count


class Workload:
    precision = Precision.FP32

    def __init__(self) -> None:
        self.source = Generator(SPEC).requires_grad_(False)
        self.source.precision = self.precision
        self.discriminator = Discriminator(SPEC).requires_grad_(False)
        self.target = copy.deepcopy(self.source)
        self.code = self.source.sample_codes(1)
        self.shot = torch.rand(1, 3, SPEC.size, SPEC.size)


class Fp32Workload(Workload):
    @retain_freed_memory()
    def time_finetuning_step(self) -> float:
        inversions = InversionResult(torch.zeros(1).long(), self.code, torch.zeros(1, 4))
        style = FilterStyle(self.shot, inversions, StyleFilters(self.shot, self.shot))
        settings = replace(
            WIDE_PRESET.sista_finetuning,
            steps=WARMUP_COUNT + STEP_COUNT,
            mixing_depth=FIRST_MIXED_STYLE / SPEC.style_count,
            feature_depths=tuple(block / (len(SPEC.widths) - 1) for block in FEATURE_BLOCKS),
        )
        recorder = StageRecorder()
        finetune_generator(self.source, self.discriminator, style, settings, Progress(recorder))
        times = dict(recorder.finish_records()[Stage.FINETUNE_GENERATOR].timestamps)
        return (times[settings.steps] - times[WARMUP_COUNT]) / STEP_COUNT

    @retain_freed_memory()
    def time_sample(self, mode: PruneMode) -> float:
        sampler = Sampler(self.source, self.target, Pruning(mode, PRUNING_PERCENTILES[mode], FIRST_PRUNED_LAYER))
        layers = range(len(self.source.layers))
        gates = torch.tensor([[layer in pruned for layer in layers] for pruned in PRUNED_LAYERS])
        batch_size = len(gates)

        def sample_batch(_: int) -> None:
            sampler(sampler.sample_latents(batch_size), gates, self.source.sample_noise(batch_size))

        return measure_mean_seconds(sample_batch, IMAGE_COUNT // batch_size) / batch_size


class Bf16Workload(Fp32Workload):
    precision = Precision.BF16


PRODUCT_WORKLOADS = ({"Ours, bf16": Bf16Workload} if has_bf16() else {}) | {"Ours, fp32": Fp32Workload}


class BaselineWorkload(Workload):
    def time_finetuning_step(self) -> float:
        target = copy.deepcopy(self.source).requires_grad_(True)
        optimizer = torch.optim.Adam(target.parameters(), WIDE_PRESET.sista_finetuning.learning_rate, betas=(0.0, 0.99))
        expected = baseline.compute_features(self.discriminator, self.shot, FEATURE_BLOCKS)

        def run_finetuning_step(_: int) -> None:
            code = mix_styles(self.code, self.source.sample_codes(1), FIRST_MIXED_STYLE)[0]
            image = baseline.generate_image(target, code, target.sample_noise(1))
            actual = baseline.compute_features(self.discriminator, image, FEATURE_BLOCKS)
            run_step(optimizer, sum(map(F.l1_loss, actual, expected)) / len(FEATURE_BLOCKS))

        return measure_mean_seconds(run_finetuning_step, STEP_COUNT)

    def time_sample(self, mode: PruneMode) -> float:
        def sample_image(index: int) -> None:
            code = self.source.sample_codes(1)[0]
            noise = self.source.sample_noise(1)
            if mode is PruneMode.NONE:
                baseline.generate_image(self.target, code, noise)
            else:
                layers = PRUNED_LAYERS[index % 2]
                baseline.generate_rewound_image(
                    self.source, self.target, code, noise, layers, PRUNING_PERCENTILES[mode]
                )

        return measure_mean_seconds(sample_image, IMAGE_COUNT)

    def time_classifier_image(self) -> float:
        """Time ResNet-50's passes alone. NRC's neighbor search is left out, in the baseline's favor."""
        network = timm.create_model("resnet50", num_classes=2)
        images = torch.randn(BATCH_SIZE, 3, 224, 224)
        optimizer = torch.optim.SGD(network.parameters(), 1e-3, momentum=0.9)
        return measure_mean_seconds(lambda _: run_step(optimizer, network(images).square().mean()), 1) / BATCH_SIZE
