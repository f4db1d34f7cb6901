import pytest
import torch

from sista_edge.runtime.bundle.specs import ClassifierSpec, Preprocessing
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.profile import capture_outputs, choose_crop_size, profile_classifier


def create_classifier(architecture, size=64):
    return Classifier(ClassifierSpec(architecture, ("a", "b"), Preprocessing(size))).requires_grad_(False).eval()


def test_resnet_cut_points_are_the_stem_and_the_blocks():
    names = [cut_point.module_name for cut_point in profile_classifier(create_classifier("resnet18")).cut_points]
    assert names == ["maxpool", *(name for stage in "1234" for name in (f"layer{stage}.0", f"layer{stage}"))]


@pytest.mark.parametrize("architecture", ["test_efficientnet", "test_convnext", "test_vit"])
def test_each_cut_point_determines_the_logits(architecture):
    classifier = create_classifier(architecture)
    for weight in classifier.parameters():
        weight += 0.1 * torch.randn_like(weight)  # some residual branches start at zero
    first_image, second_image = 255 * torch.rand(2, 1, 3, 64, 64)
    cut_points = profile_classifier(classifier).cut_points
    assert len(cut_points) >= 4
    for cut_point in cut_points:
        with capture_outputs(classifier, [cut_point.module_name]) as outputs:
            expected = classifier(first_image)
        module = classifier.network.get_submodule(cut_point.module_name)
        with module.register_forward_hook(lambda *_, output=outputs[0]: output):
            torch.testing.assert_close(classifier(second_image), expected)


def test_last_cut_point_is_before_a_convolutional_head():
    classifier = create_classifier("efficientvit_b0")
    with capture_outputs(classifier, [profile_classifier(classifier).find_cut_point(1.0).module_name]) as outputs:
        classifier.compute_features_and_logits(torch.zeros(1, 3, 64, 64))
    assert len(outputs) == 1


@pytest.mark.parametrize(
    ("architecture", "expected"), [("test_resnet", 48), ("vit_tiny_patch16_224", 64), ("convnet6", 64)]
)
def test_only_convolutional_networks_are_cropped(architecture, expected):
    assert choose_crop_size(create_classifier(architecture), 48) == expected
