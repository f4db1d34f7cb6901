import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from sista_edge import api
from sista_edge.errors import SistaError
from sista_edge.runtime.bundle.manifest import SOURCE_GAN
from sista_edge.runtime.bundle.storage import BUILT_IN_DIRECTORY, Bundle
from sista_edge.runtime.train import checkpointing
from tests.helpers import QUICK, TINY_TRAINING, interrupt_at, read_directory, start_python, write_digits


def run_training(data, out, **options):
    return api.train(data, out=out, device="cpu", **TINY_TRAINING | options)


def test_resumed_run_matches_uninterrupted_run(labeled, monkeypatch):
    monkeypatch.setattr(checkpointing, "CHECKPOINT_SECONDS", 0)
    for stage_label, step in (("Classifier", 2), ("Generator", 3)):
        with pytest.raises(KeyboardInterrupt):
            run_training(labeled, "resumed", progress=interrupt_at(stage_label, step))
    assert not Path("resumed").exists()
    with pytest.raises(SistaError, match="other data or options"):
        run_training(labeled, "resumed", seed=1)

    first_steps = {}
    resumed = run_training(labeled, "resumed", progress=lambda stage, done, total: first_steps.setdefault(stage, done))
    assert first_steps["Generator"] == 3
    assert read_directory(resumed.out) == read_directory(run_training(labeled, "uninterrupted").out)
    assert sorted(path.name for path in Path().iterdir()) == ["resumed", "uninterrupted"]


def test_checkpoints_keep_their_stored_format(labeled, monkeypatch):
    """A run that an earlier version started resumes only if these names are unchanged."""
    monkeypatch.setattr(checkpointing, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        run_training(labeled, "out", progress=interrupt_at("Encoder", 1))
    checkpoints = {path.stem: torch.load(path) for path in Path("out.training").glob("*.checkpoint")}
    assert all(set(checkpoint) == {"done", "parts", "random"} for checkpoint in checkpoints.values())
    assert {name: set(checkpoint["parts"]) for name, checkpoint in checkpoints.items()} == {
        "Classifier": {"classifier", "optimiser"},
        "Generator-warm-up": {"networks", "optimiser"},
        "Generator": {"networks", "augmentation", "generator_optimiser", "discriminator_optimiser"},
        "Encoder": {"encoder", "optimiser"},
    }
    assert set(checkpoints["Generator"]["parts"]["augmentation"]) == {"chance", "signs"}
    autoencoder_state = checkpoints["Generator-warm-up"]["parts"]["networks"]
    assert {key.partition(".")[0] for key in autoencoder_state} == {"generator", "blocks", "posterior"}
    settings = json.loads(Path("out.training/run.settings").read_text())
    assert " ".join(settings) == "classifier data_sha256 effort gan images processes seed start"


@pytest.mark.slow
def test_trained_bundle_is_accurate_and_adaptable(tmp_path, shot):
    result = run_training(write_digits(tmp_path / "data", [0, 1], 20), "source", effort=0.015)
    assert result.classes == ("0", "1") and result.sample_grid.exists()
    assert (result.images, result.held_out_images, result.held_out_accuracy) == (40, 4, 1)
    assert api.eval(write_digits(tmp_path / "new", [0, 1], 20, seed=1), model="source").accuracy > 0.9
    assert api.adapt(shot, model="source", **QUICK).verified


@pytest.mark.slow
def test_training_accepts_custom_sizes_and_non_square_grayscale_images_in_bf16(labeled):
    for path in shutil.copytree(labeled, Path("data")).glob("*/*.png"):
        Image.open(path).convert("L").resize((70, 40)).save(path)
    result = run_training(
        "data", "source", size=64, classifier="test_resnet", classifier_size=40, precision="bf16", effort=0.0001
    )
    bundle = Bundle.open("source")
    assert (bundle.gan.size, bundle.classifier.preprocessing.size, result.precision) == (64, 40, "bf16")
    assert result.held_out_images == 3 and api.verify(model="source").passed


def test_reused_classifier_is_evaluated_and_missing_classes_are_reported(tmp_path):
    result = run_training(write_digits(tmp_path / "data", [0, 1], 10), "source", classifier="digits")
    assert (
        read_directory(result.out)["classifier.safetensors"]
        == read_directory(BUILT_IN_DIRECTORY)["classifier.safetensors"]
    )
    assert result.held_out_accuracy == 1 and not result.covers_every_class and "7" in result.missing_classes
    (tmp_path / "data/1").rename(tmp_path / "data/one")
    with pytest.raises(SistaError, match="'one', which the model does not know"):
        run_training(tmp_path / "data", "other", classifier="digits")


def test_reused_classifier_needs_no_labels(labeled):
    result = run_training(labeled / "3", "source", classifier="digits", export=False)
    assert (result.images, result.held_out_accuracy) == (3, None) and "unlabeled" in result.notes[0]


@pytest.mark.slow
def test_reused_generator_is_unchanged(tmp_path):
    data = write_digits(tmp_path / "data", [0, 1], 20)
    result = api.train(data, generator="digits", out="source", effort=0.03, export=False)
    assert result.covers_every_class and result.classes == ("0", "1")
    assert all(read_directory(result.out)[name] == read_directory(BUILT_IN_DIRECTORY)[name] for name in SOURCE_GAN)


# Runs the command line, and saves each rank's weights and next random numbers after each stage.
SPY_SCRIPT = """
import os, torch
from sista_edge import cli
from sista_edge.runtime.train.checkpointing import CheckpointedRun

iterate_steps = CheckpointedRun.iterate_steps

def iterate_and_save(self, stage, step_count, objects):
    yield from iterate_steps(self, stage, step_count, objects)
    networks = [item for item in objects.values() if isinstance(item, torch.nn.Module)]
    weights = torch.cat([weight.flatten() for network in networks for weight in network.parameters()])
    torch.save((weights, torch.rand(4)), f"{stage.value}.{os.environ['RANK']}")

CheckpointedRun.iterate_steps = iterate_and_save
cli.main()
"""


@pytest.mark.slow
def test_two_torchrun_processes_train_one_valid_bundle(labeled, shot):
    Path("spy.py").write_text(SPY_SCRIPT)
    launcher_arguments = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "spy.py"]
    options = ["--out=source", "--width=8", "--effort=0.002", "--device=cpu", "--json"]
    stdout, stderr = start_python(*launcher_arguments, "train", labeled, *options).communicate()
    assert json.loads(stdout or "{}").get("processes") == 2, stderr
    for stage in ("Classifier", "Generator warm-up", "Generator", "Encoder"):
        weights, random_values = zip(*(torch.load(f"{stage}.{rank}") for rank in (0, 1)), strict=True)
        assert torch.equal(*weights)
        assert not torch.equal(*random_values)
    assert api.verify(model="source").passed and api.adapt(shot, model="source", **QUICK).verified
    assert not Path("source.training").exists()


def test_invalid_input_is_reported_and_leaves_no_files(tmp_path):
    data = write_digits(tmp_path / "data", [0])
    with pytest.raises(SistaError, match="two or more"):
        run_training(data, "out")
    write_digits(data, [1])
    with pytest.raises(SistaError, match="no model named 'resnet9000'"):
        run_training(data, "out", classifier="resnet9000")
    (data / "1/broken.png").write_text("no")
    with pytest.raises(SistaError, match=r"broken\.png"):
        run_training(data, "out")
    assert list(tmp_path.iterdir()) == [data]


def test_concurrent_run_on_the_same_output_is_rejected(labeled):
    errors = []

    def start_concurrent_run(stage, done, total):
        if (stage, done) == ("Generator", 1):
            with pytest.raises(SistaError, match="Another run") as error:
                run_training(labeled, "out")
            errors.append(error)

    assert run_training(labeled, "out", progress=start_concurrent_run).sample_grid.exists()
    assert len(errors) == 1


def test_classifier_trains_without_a_gan(labeled):
    result = api.train(labeled, out="source", gan=False, effort=0.02, device="cpu")
    assert result.sample_grid is None and api.inspect(model="source").generator is None
    assert api.eval(labeled, model="source", backend="onnxruntime").accuracy > 0.5
