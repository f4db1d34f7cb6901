from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from sista_edge import api
from sista_edge.errors import SistaError, UsageError
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_generator
from tests.helpers import read_directory


def test_latents_are_sampled_in_order_with_stored_noise():
    generator = load_generator(Bundle.open("digits"), torch.device("cpu"))
    z = torch.randn(70, generator.spec.latent_size)
    np.save("z.npy", z.double().numpy())
    api.sample(model="digits", out="out", latents="z.npy", seed=5, device="cpu")
    actual = np.stack([Image.open(path) for path in sorted(Path("out").iterdir())])
    expected = (generator(generator.map_latents(z)).clamp(-1, 1).permute(0, 2, 3, 1).numpy() + 1) * 127.5
    assert np.abs(actual - expected).max() < 0.51


def test_pruning_defaults_to_that_of_the_adaptation(adapted):
    def sample_files(prune):
        return read_directory(api.sample(model=adapted, out=str(prune), count=4, prune=prune, device="cpu").out)

    assert sample_files(None) == sample_files("rewind") != sample_files("none")


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.zeros((2, 5)), "shape"), (np.full((2, 64), np.nan), "finite"), (np.array([{}]), "not a .npy")],
)
def test_invalid_latents_are_rejected(array, message):
    np.save("z.npy", array)
    with pytest.raises(SistaError, match=message):
        api.sample(model="digits", out="out", latents="z.npy")
    assert not Path("out").exists()


@pytest.mark.parametrize("options", [{"count": 2, "latents": "z.npy"}, {"condition": 0}])
def test_usage_error_names_its_parameters(options):
    with pytest.raises(UsageError) as error:
        api.sample(model="digits", out="out", **options)
    assert error.value.parameters == tuple(options)
