import pytest
import safetensors.torch
import torch

from sista_edge.runtime.bundle.specs import GAN_SIZES, ClassifierSpec, GanSpec, Preprocessing
from sista_edge.runtime.bundle.weights import serialize_network
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.discriminator import Discriminator
from sista_edge.runtime.models.encoder import Encoder
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.layers import apply_activation, blur_features, downsample_features


@pytest.mark.parametrize("size", GAN_SIZES)
@torch.no_grad()
def test_network_shapes_are_compatible_at_every_size(size):
    spec = GanSpec(tuple(range(3, 1 + size.bit_length())), latent_size=7, mapping_layers=1)
    generator = Generator(spec)
    codes = generator.sample_codes(2)
    images = generator(codes, generator.sample_noise(2))
    assert images.shape == (2, 3, size, size)
    assert Discriminator(spec)(images).shape == (2, 1)
    assert Encoder(spec)(images, generator.w_mean).shape == codes.shape


def test_generated_image_is_independent_of_its_batch():
    generator = Generator(GanSpec.create_tapered(32, 16))
    codes = generator.sample_codes(3)
    torch.testing.assert_close(generator(codes)[1:2], generator(codes[1:2]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("padding", [1, 2])
def test_blur_passes_first_and_second_order_gradient_checks(padding):
    x = torch.randn(1, 2, 5, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: blur_features(x, padding, 4.0), x)
    assert torch.autograd.gradgradcheck(lambda x: blur_features(x, padding, 4.0).square(), x)


@pytest.mark.parametrize("architecture", ["convnet6", "resnet18", "vit_tiny_patch16_224"])
def test_classifiers_expose_features(architecture):
    classifier = Classifier(ClassifierSpec(architecture, ("a", "b", "c"), Preprocessing(32))).eval()
    pixels = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    features, logits = classifier.compute_features_and_logits(pixels)
    assert features.shape == (2, classifier.network.num_features)
    torch.testing.assert_close(logits, classifier(pixels))


def test_clamped_activation_matches_autograd():
    x = torch.linspace(-9, 9, 100, requires_grad=True)
    actual = apply_activation(x * 1, 1.5)
    expected = torch.nn.functional.leaky_relu(x, 0.2).clamp(-1.5, 1.5)
    assert torch.equal(actual, expected)
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (actual, expected)))


def test_shared_layer_is_serialized_under_both_names():
    layer = torch.nn.Linear(2, 2)
    assert len(safetensors.torch.load(serialize_network(torch.nn.Sequential(layer, layer)))) == 4


def test_downsampling_equals_strided_blur_and_passes_gradient_checks():
    x = torch.randn(1, 2, 6, 6, dtype=torch.float64, requires_grad=True)
    assert torch.allclose(downsample_features(x), blur_features(x, 1)[..., ::2, ::2])
    assert torch.autograd.gradcheck(downsample_features, x)
    assert torch.autograd.gradgradcheck(downsample_features, x)
