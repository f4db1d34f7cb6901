"""A pickled module imports only if it computes the same function as the stock network."""

import pytest
import timm
import torch
import torchvision
from timm.layers import convert_sync_batchnorm
from torch import nn
from torchvision.transforms import Normalize, Resize

from sista_edge.errors import SistaError
from sista_edge.runtime.importers.classifiers import ClassifierOptions
from sista_edge.runtime.importers.components import import_classifier

ARCH = "test_resnet"
IDENTITY_PREPROCESSING = {"size": 32, "mean": (0, 0, 0), "std": (1, 1, 1)}


class CustomResNet(timm.models.ResNet):
    pass


class Wrapper(nn.Module):
    def __init__(self, model, **layers):
        super().__init__()
        self.model = model
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, images):
        return self.model(images)


def scale_output(module, inputs, output):
    return 2 * output


def create_model(name=ARCH, **options):
    return timm.create_model(name, num_classes=3, **options)


def set_attribute(model, path, value):
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, value)
    return model


def replace_head(model, *layers):
    return set_attribute(model, "fc", nn.Sequential(nn.Dropout(), model.fc, *layers))


def add_hook(model):
    model.maxpool.register_forward_hook(scale_output)
    return model


def import_model(model, arch=None, classes="3", **overrides):
    torch.save(model, "model.pt")
    options = ClassifierOptions(arch, classes, IDENTITY_PREPROCESSING | overrides)
    return import_classifier("model.pt", options).classifier


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: set_attribute(create_model(), "conv1.0.stride", (1, 1)), r"conv1.0.stride is \(1, 1\)"),
        (lambda: set_attribute(create_model(), "conv1.0.padding_mode", "reflect"), "padding_mode"),
        (lambda: set_attribute(create_model(), "bn1.eps", 1e-3), "bn1.eps is 0.001, expected 1e-05"),
        (lambda: set_attribute(create_model(), "maxpool.ceil_mode", True), "ceil_mode"),
        (lambda: set_attribute(create_model(), "maxpool", nn.Identity()), "maxpool is missing its MaxPool2d"),
        (lambda: set_attribute(create_model(), "layer1.0.aa", nn.AvgPool2d(2)), "aa is an extra AvgPool2d"),
        (lambda: set_attribute(create_model(), "forward", scale_output), "forward is replaced"),
        (lambda: set_attribute(create_model(), "__class__", CustomResNet), "CustomResNet, expected ResNet"),
        (lambda: create_model(act_layer="silu"), "SiLU, expected ReLU"),
        (lambda: create_model(global_pool="max"), "pool_type is 'max'"),
        (lambda: create_model(output_stride=16), "stride|dilation|padding"),
        (lambda: create_model("test_vit", img_size=32, num_heads=4), "num_heads is 4"),
        (lambda: create_model("test_vit", img_size=32, act_layer="gelu_tanh"), "expected GELU"),
        (lambda: replace_head(create_model(), nn.ReLU()), "fc.2 is an extra ReLU"),
        (lambda: add_hook(create_model()), "maxpool has a forward hook"),
        (lambda: nn.Sequential(Resize(64), create_model()), "0 is an extra Resize"),
        (lambda: nn.Sequential(Normalize([0.5], [1]), create_model()), "`mean='0.5'`"),
        (lambda: Wrapper(create_model(), resize=nn.Upsample(64)), "resize is an extra Upsample"),
        (lambda: {"model": nn.DataParallel(create_model(act_layer="gelu"))}, "GELU, expected ReLU"),
    ],
)
def test_modified_model_is_rejected(create, message):
    with pytest.raises(SistaError, match=message):
        import_model(create())


@pytest.mark.parametrize(
    "create",
    [
        lambda: create_model(drop_rate=0.2, drop_path_rate=0.2, drop_block_rate=0.1),
        lambda: create_model("test_vit", img_size=32, drop_path_rate=0.1, dynamic_img_size=True),
        lambda: convert_sync_batchnorm(create_model("test_efficientnet")),
        lambda: replace_head(create_model(), nn.LogSoftmax(1)),
        lambda: set_attribute(create_model(), "act1", nn.Sequential(nn.ReLU(), nn.Dropout2d())),
        lambda: set_attribute(create_model(), "maxpool", nn.MaxPool2d((3, 3), (2, 2), (1, 1))),
        lambda: set_attribute(create_model(), "criterion", nn.CrossEntropyLoss()),
        lambda: Wrapper(create_model(), criterion=nn.CrossEntropyLoss(), softmax=nn.Softmax(1)),
    ],
)
def test_equivalent_model_gives_the_same_probabilities(create):
    model = create().eval()
    images = torch.rand(2, 3, 32, 32)
    assert torch.allclose(import_model(model)(255 * images).softmax(1), model(images).softmax(1), atol=1e-5)


def test_grayscale_model_with_one_logit_imports():
    model = create_model(in_chans=1)
    images = torch.rand(2, 1, 32, 32)
    model.fc = nn.Sequential(nn.Dropout(), nn.Linear(model.num_features, 1), nn.Sigmoid())
    actual = import_model(model.eval(), classes="no,yes")(255 * images.expand(-1, 3, -1, -1)).softmax(1)
    assert torch.allclose(actual[:, 1:], model(images), atol=1e-5)


def test_wrapper_normalization_must_match_the_preprocessing():
    wrapper = Wrapper(create_model())
    wrapper.register_buffer("mean", torch.tensor([0.1, 0.2, 0.3]).reshape(1, 3, 1, 1))
    with pytest.raises(SistaError, match=r"`mean='0.1,0.2,0.3'`"):
        import_model({"state_dict": wrapper.state_dict()}, ARCH)
    import_model({"state_dict": wrapper.state_dict()}, ARCH, mean=(0.1, 0.2, 0.3))


def test_torchvision_model_is_compared_with_torchvision():
    model = torchvision.models.resnet18(num_classes=3)
    model.class_to_idx = {"b": 1, "c": 0, "a": 2}
    spec = import_model(model, "resnet18", classes=None).spec
    assert (spec.library, spec.classes) == ("torchvision", ("c", "b", "a"))
    model.avgpool = nn.AdaptiveMaxPool2d(1)
    with pytest.raises(SistaError, match="torchvision's resnet18: avgpool is AdaptiveMaxPool2d"):
        import_model(model, "resnet18", classes=None)


def test_timm_model_supplies_its_architecture_and_preprocessing():
    model = create_model(pretrained_cfg_overlay={"mean": (0.1, 0.2, 0.3), "label_names": ["c", "a", "b"]})
    torch.save(model, "model.pt")
    spec = import_classifier("model.pt").classifier.spec
    assert (spec.architecture, spec.classes) == (ARCH, ("c", "a", "b"))
    assert spec.preprocessing.mean == (0.1, 0.2, 0.3)
