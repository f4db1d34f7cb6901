"""Construction of timm and torchvision networks and `convnet6` by name, all with timm's interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import timm
import torchvision
from timm.layers.conv_bn_act import ConvNormAct
from timm.models import generate_default_cfgs, register_model
from torch import Tensor, nn

from sista_edge.errors import SistaError, get_first_line
from sista_edge.runtime.bundle.specs import ClassifierSpec

# SqueezeNet has no linear head. The others depend on `transform_input`, which is not in a state dict.
UNSUPPORTED_TORCHVISION_MODELS = {"squeezenet1_0", "squeezenet1_1", "googlenet", "inception_v3"}
CONVNET_WIDTHS = (16, 32, 64)

default_cfgs = generate_default_cfgs({"convnet6": {"fixed_input_size": True}})  # timm reads this module attribute


class LinearHeadNet(nn.Module):
    """timm's interface for a subclass whose `forward_features` returns the N×`num_features` inputs of `head`."""

    head: nn.Module
    forward_features: Callable[[Tensor], Tensor]

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return x if pre_logits else self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.forward_features(x))


class ConvNet(LinearHeadNet):
    """A plain network with a dense head for 32 and 64 pixels. timm's models are designed for 224.

    Residual networks of this size with a pooled head are as accurate on the source, but adapt worse: a small change
    of background collapses the predictions to one class.
    """

    num_features = 128

    def __init__(self, num_classes: int, img_size: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for input_width, width in zip((3, *CONVNET_WIDTHS), CONVNET_WIDTHS, strict=False):
            layers += [ConvNormAct(input_width, width, 3), ConvNormAct(width, width, 3), nn.MaxPool2d(2)]
        dense = nn.Linear(CONVNET_WIDTHS[-1] * (img_size // 8) ** 2, self.num_features)
        self.features = nn.Sequential(*layers, nn.Flatten(), dense, nn.BatchNorm1d(self.num_features), nn.ReLU())
        self.head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()

    def forward_features(self, x: Tensor) -> Tensor:
        return self.features(x)


@register_model
def convnet6(num_classes: int = 1000, img_size: int = 32, **unused: Any) -> nn.Module:
    """timm registers a model under the name of its function."""
    return ConvNet(num_classes, img_size)


class TorchvisionNet(LinearHeadNet):
    """A torchvision model whose last linear layer is moved to `head`."""

    def __init__(self, name: str, class_count: int, size: int) -> None:
        super().__init__()
        options = {"image_size": size} if name.startswith("vit_") else {}
        self.body = torchvision.models.get_model(name, num_classes=class_count or 1, **options)
        linear_layers = [(key, layer) for key, layer in self.body.named_modules() if isinstance(layer, nn.Linear)]
        self.head_name, head = linear_layers[-1]
        self.body.set_submodule(self.head_name, nn.Identity())
        self.head = head if class_count else nn.Identity()
        self.num_features = head.in_features

    def forward_features(self, x: Tensor) -> Tensor:
        return self.body(x)

    def to_torchvision_key(self, key: str) -> str:
        """Convert a `key` of this module's state dict to torchvision's key."""
        prefix, suffix = key.split(".", 1)
        return suffix if prefix == "body" else f"{self.head_name}.{suffix}"

    @contextmanager
    def restore_head(self) -> Iterator[nn.Module]:
        """Yield the model as torchvision builds it, with `head` in its original position."""
        self.body.set_submodule(self.head_name, self.head)
        try:
            yield self.body
        finally:
            self.body.set_submodule(self.head_name, nn.Identity())


def find_model_libraries(name: str) -> list[str]:
    """Return the libraries that have a supported architecture `name`, with timm first."""
    libraries = ["timm"] if timm.is_model(name) else []
    if name in torchvision.models.list_models(torchvision.models) and name not in UNSUPPORTED_TORCHVISION_MODELS:
        libraries.append("torchvision")
    return libraries


def get_size_arguments(name: str, size: int) -> dict[str, Any]:
    """Return the arguments of `timm.create_model` that set `size`, if `name` has a fixed input size."""
    return {"img_size": size} if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False) else {}


def create_network(spec: ClassifierSpec) -> nn.Module:
    """Create the network of `spec` with random weights. It has no head if `spec.mixture_size` is set."""
    name = spec.architecture
    size = spec.preprocessing.size
    class_count = 0 if spec.mixture_size else len(spec.classes)
    if spec.library not in find_model_libraries(name):
        raise SistaError(f"{spec.library} has no model named '{name}'. Try convnet6 or resnet18.")
    try:
        if spec.library == "torchvision":
            return TorchvisionNet(name, class_count, size)
        return timm.create_model(name, num_classes=class_count, **get_size_arguments(name, size))
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        message = f"{spec.library} cannot build '{name}' at {size}×{size}: {get_first_line(error)}. Try another size."
        raise SistaError(message) from error
