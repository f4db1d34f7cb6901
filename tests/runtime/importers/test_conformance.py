"""Comparing imported networks with the outputs of the reference implementations."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from sista_edge import api
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_discriminator, load_encoder, load_generator
from sista_edge.runtime.system.torch_config import CPU
from tests.helpers import mark_slow
from tests.runtime.importers.checkpoints import (
    CASE_DIRECTORY,
    generate_networks,
    generate_tensor,
    save_encoder,
    save_nvidia,
    save_rosinality,
)


@pytest.fixture(autouse=True)
def temporary_file_cleanup(tmp_path):
    """pytest keeps `tmp_path` by default, and the full-size checkpoints total several gigabytes."""
    yield
    shutil.rmtree(tmp_path)


def load_reference_outputs(case):
    return {key: torch.from_numpy(value) for key, value in np.load(CASE_DIRECTORY / f"{case}.npz").items()}


def assert_close(actual, expected):
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize("case", ["ada-cifar-32", *mark_slow("rosinality-256", "rosinality-1024", "ada-512")])
def test_stylegan_matches_reference_outputs(case):
    save = save_nvidia if case.startswith("ada") else save_rosinality
    result = api.import_(generator=save(generate_networks(case), "network"), out="bundle")
    assert not result.notes and not Path("ran").exists()
    bundle = Bundle.open("bundle")
    expected = load_reference_outputs(case)
    generator = load_generator(bundle, CPU)
    discriminator = load_discriminator(bundle, CPU)
    codes = generator.map_latents(torch.cat([expected["z"], expected.get("c", torch.zeros(2, 0))], 1))
    assert_close(codes[:, 0], expected["w"])
    image = generator(codes)
    stride = max(1, image.shape[-1] // 64)
    assert_close(image[..., ::stride, ::stride], expected["image"])

    means = []
    for block in discriminator.blocks:
        block.register_forward_hook(lambda _, __, x: means.append(x.mean((2, 3), dtype=torch.float64)))
    assert_close((discriminator(image) * expected.get("c", 1)).sum(1, keepdim=True), expected["logit"])
    for name in (name for name in expected if name.startswith("block")):
        assert_close(means[int(name[5:])], expected[name])


@pytest.mark.parametrize(
    ("case", "encoder_type", "latent_avg"),
    [("psp-1024", "GradualStyleEncoder", None), ("e4e-1024", "Encoder4Editing", torch.ones(18, 512))],
    ids=["psp", "e4e"],
)
@pytest.mark.slow
def test_encoder_matches_reference_outputs(case, encoder_type, latent_avg):
    api.import_(
        encoder=save_encoder(generate_networks(case)["encoder"], encoder_type, "file", latent_avg=latent_avg),
        out="bundle",
    )
    image = generate_tensor("input", {"shape": [1, 3, 256, 256], "mean": 0, "std": 0.5})
    codes = load_encoder(Bundle.open("bundle"), CPU)(image, torch.full((512,), 7.0))
    assert_close(codes - (0 if latent_avg is None else latent_avg), load_reference_outputs(case)["codes"])
