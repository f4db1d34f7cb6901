"""Time and peak memory of each stage of `adapt` with config-f, e4e and ResNet-50, all with random weights."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.common import print_table
from sista_edge.commands.adapt import AdaptationJob, run_adaptation
from sista_edge.diagnostics.stage_timing import create_timing_inputs
from sista_edge.options import SAMPLING_PRECISIONS, Backend, ExecutionConfig, MethodName
from sista_edge.progress import Progress
from sista_edge.runtime.adapt.plan import create_plan
from sista_edge.runtime.adapt.stage import Overrides
from sista_edge.runtime.bundle.manifest import CLASSIFIER, DISCRIMINATOR, ENCODER, GENERATOR, Manifest
from sista_edge.runtime.bundle.specs import ClassifierSpec, EncoderSpec, GanSpec, Preprocessing
from sista_edge.runtime.bundle.storage import Bundle, write_bundle
from sista_edge.runtime.bundle.weights import serialize_network
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.discriminator import Discriminator
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.psp import PspEncoder
from sista_edge.runtime.system.host_memory import retain_freed_memory
from sista_edge.runtime.system.profiling import StageRecorder
from sista_edge.runtime.system.torch_config import to_torch_device


def write_source_bundle(directory: Path, size: int) -> None:
    torch.manual_seed(0)
    gan = replace(GanSpec.create_config_f(size), clamp=256)  # as in NVIDIA's later models, the costlier case
    classifier = ClassifierSpec("resnet50", ("no", "yes"), Preprocessing(224))
    encoder = EncoderSpec("e4e", gan.style_count)
    networks = {
        CLASSIFIER: Classifier(classifier),
        GENERATOR: Generator(gan),
        DISCRIMINATOR: Discriminator(gan),
        ENCODER: PspEncoder(encoder),
    }
    contents = {name: serialize_network(network) for name, network in networks.items()}
    write_bundle(directory, Manifest(classifier, gan, None, (), encoder), contents, force=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--method", default="twins", choices=MethodName)
    for option in ("--steps", "--samples", "--epochs"):
        parser.add_argument(option, type=int, help="for a brief run")
    for option in ("--precision", "--device"):
        parser.add_argument(option, default="auto")
    options = parser.parse_args()
    config = ExecutionConfig.parse(Backend.AUTO, options.device, options.precision, SAMPLING_PRECISIONS)
    overrides = Overrides(steps=options.steps, samples=options.samples, epochs=options.epochs, guard=False)
    with tempfile.TemporaryDirectory() as directory, retain_freed_memory():
        source = Path(directory, "source")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(write_source_bundle, source, options.size).result()
        bundle = Bundle.open(source)
        paths = create_timing_inputs()
        plan = create_plan(bundle, paths, MethodName(options.method), overrides)
        job = AdaptationJob(
            model=str(source), bundle=bundle, paths=paths, plan=plan, out=Path(directory, "out"), config=config
        )
        recorder = StageRecorder(to_torch_device(config.device))
        run_adaptation(job, Progress(recorder))
        records = recorder.finish_records()
    rows = [
        [stage.value, f"{record.seconds:.1f}", f"{record.peak_bytes / 1e9:.2f}", f"{record.gpu_peak_bytes / 1e9:.2f}"]
        for stage, record in records.items()
    ]
    total_row = ["All", f"{sum(record.seconds for record in records.values()):.1f}", "", ""]
    print_table(["Stage", "Seconds", "Host GB", "GPU GB"], [*rows, total_row])


if __name__ == "__main__":
    main()
