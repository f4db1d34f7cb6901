from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from sista_edge import api
from sista_edge.errors import SistaError, UsageError
from sista_edge.runtime.bundle.storage import Bundle
from sista_edge.runtime.bundle.weights import load_discriminator, load_generator
from sista_edge.runtime.system.torch_config import CPU
from tests.helpers import QUICK, read_directory
from tests.runtime.importers.checkpoints import generate_tiny_networks, save_encoder, save_nvidia, save_rosinality


@pytest.fixture
def rosinality():
    return generate_tiny_networks("rosinality-256")


@pytest.fixture
def nvidia():
    return generate_tiny_networks("ada-cifar-32")


def import_bundle(file, out="bundle"):
    return Bundle.open(api.import_(generator=file, out=out).out)


def test_all_checkpoint_formats_give_identical_generator_weights(rosinality):
    state = rosinality["g_ema"]
    save_rosinality({"g": {key: value + 1 for key, value in state.items()}} | rosinality, "plain")
    save_rosinality(rosinality, "legacy", _use_new_zipfile_serialization=False)
    torch.save({f"module.{key}": value for key, value in state.items() if "kernel" not in key}, "bare")
    safetensors.torch.save_file(state, "safe")
    save_encoder({}, "", "e4e", decoder=state)
    actual = {
        import_bundle(name, f"{name}-out").read_file("generator.safetensors")
        for name in ("plain", "legacy", "bare", "safe", "e4e")
    }
    assert len(actual) == 1


def test_missing_noise_is_generated_deterministically(rosinality):
    save_rosinality(
        {"g_ema": {key: value for key, value in rosinality["g_ema"].items() if "noises" not in key}}, "file"
    )
    assert read_directory(import_bundle("file", "a").directory) == read_directory(import_bundle("file", "b").directory)


@pytest.mark.slow
def test_generator_with_no_discriminator_and_different_size_adapts(rosinality, shot):
    file = save_rosinality({"g_ema": rosinality["g_ema"]}, "file")
    result = api.import_(generator=file, classifier="digits", out="bundle")
    assert not result.discriminator and "no discriminator" in result.notes[0]
    assert api.adapt(shot, model="bundle", **QUICK).verified
    bundle = Bundle.open("adapted")
    assert bundle.get_checksum("target_generator.safetensors") != bundle.get_checksum("generator.safetensors")


def read_pixels(directory):
    return [np.asarray(Image.open(path), dtype=int) for path in sorted(Path(directory).iterdir())]


@pytest.mark.slow
def test_conditional_generator_samples_exports_and_adapts(nvidia, shot):
    api.import_(generator=save_nvidia(nvidia, "file"), model="digits", out="bundle")
    assert not Bundle.open("bundle").has_file("encoder.safetensors")  # it belonged to the replaced generator
    np.save("z.npy", np.ones((4, 8)))
    np.save("zc.npy", np.concatenate([np.ones(8), np.eye(10)[3]]))
    api.sample(model="bundle", latents="z.npy", out="cycled")
    api.sample(model="bundle", latents="zc.npy", out="one_hot")
    api.sample(model="bundle", latents="z.npy", condition=3, out="class_3")
    *other_classes, expected = read_pixels("cycled")
    assert all(np.abs(pixels - expected).max() > 1 for pixels in other_classes)
    # Convolutions round differently at each batch size, which can change a pixel by one level.
    assert all(np.abs(pixels - expected).max() <= 1 for pixels in read_pixels("class_3") + read_pixels("one_hot"))
    with pytest.raises(UsageError, match="from 0 to 9"):
        api.sample(model="bundle", condition=10, out="none")
    api.adapt(shot, model="bundle", backend="onnxruntime", **QUICK)
    assert Path("adapted/generator.onnx") in api.export(model="adapted").files


def test_grayscale_gan_matches_its_single_channel_outputs(nvidia):
    grayscale = {
        key: value[:1] if key.endswith(("torgb.weight", "torgb.bias")) else value
        for key, value in nvidia["G_ema"].items()
    }
    input_weight = nvidia["D"]["b32.fromrgb.weight"][:, :1]
    bundle = import_bundle(
        save_nvidia({"G_ema": grayscale, "D": nvidia["D"] | {"b32.fromrgb.weight": input_weight}}, "grayscale")
    )
    rgb_generator = load_generator(import_bundle(save_nvidia(nvidia, "rgb"), "other"), CPU)
    generator = load_generator(bundle, CPU)
    codes = generator.sample_codes(2)
    image = generator(codes)
    assert torch.allclose(image, rgb_generator(codes)[:, :1], atol=1e-5)
    expected = torch.conv2d(image[:, :1], input_weight, nvidia["D"]["b32.fromrgb.bias"])
    actual = load_discriminator(bundle, CPU).compute_features(image, 0)[0]
    assert torch.allclose(actual, 2**0.5 * torch.nn.functional.leaky_relu(expected, 0.2), atol=1e-4)


@pytest.mark.parametrize(
    ("modify_state", "message"),
    [
        (lambda state: {"synthesis.L0_36_512.weight": torch.ones(1)}, "StyleGAN3"),
        (lambda state: {"fc.weight": torch.ones(1)}, "no StyleGAN2 generator"),
        (lambda state: state | {"synthesis.b8.skip.weight": torch.ones(1)}, "extra tensor"),
        (lambda state: state | {"synthesis.b8.resample_filter": torch.ones(4, 4)}, r"\[1, 3, 3, 1\]"),
        (lambda state: state | {"synthesis.b8.conv1.bias": torch.ones(8) * torch.nan}, "not finite"),
        (lambda state: {key: value for key, value in state.items() if "b8.torgb" not in key}, "missing tensor"),
        (lambda state: {key: value for key, value in state.items() if "b32" not in key}, "32 to 1024"),
    ],
)
def test_unsupported_generator_is_rejected(nvidia, modify_state, message):
    with pytest.raises(SistaError, match=message):
        import_bundle(save_nvidia({"G_ema": modify_state(nvidia["G_ema"])}, "file"))
    assert not Path("bundle").exists()


def test_unsupported_activation_attribute_is_rejected(nvidia):
    with pytest.raises(SistaError, match="swish, expected lrelu"):
        import_bundle(save_nvidia(nvidia, "file", activation="swish"))


@pytest.mark.parametrize(
    ("encoder_type", "message"),
    [
        (None, "no 'opts.encoder_type'"),
        ("BackboneEncoder", "is a BackboneEncoder"),
        ("Encoder4Editing", "not a standard"),
    ],
)
def test_unsupported_encoder_is_rejected(encoder_type, message):
    with pytest.raises(SistaError, match=message):
        api.import_(encoder=save_encoder({"input_layer.0.weight": torch.ones(1)}, encoder_type, "file"), out="bundle")
