"""Checking that a saved model is the stock (unmodified) network, which is the only one a bundle can build.

Tensor shapes do not show a changed stride or activation. Saved `timm.create_model` arguments do, and so
do the class names and attributes of a pickled module tree.
"""

import inspect
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from sista_edge.errors import SistaError, UsageError
from sista_edge.runtime.bundle.specs import LIBRARIES
from sista_edge.runtime.importers.checkpoint import SCALAR_TYPES, Entries, PickledObject
from sista_edge.runtime.importers.preprocessing import TIMM_CONFIG_KEYS
from sista_edge.runtime.importers.weights import ArchitectureMismatchError
from sista_edge.runtime.models.backbones import TorchvisionNet
from sista_edge.runtime.models.classifier import Classifier

type Module = nn.Module | PickledObject
type Layers = list[tuple[str, Module]]  # each with its path

# Classes that compute the same function in eval mode, under their lowercase names.
CLASS_ALIASES = {
    **dict.fromkeys(("syncbatchnorm", "frozenbatchnorm2d", "batchnorm1d", "batchnorm2d"), "batchnorm"),
    **dict.fromkeys(("syncbatchnormact", "frozenbatchnormact2d"), "batchnormact2d"),
    **dict.fromkeys(("convbnrelu", "convbnactivation", "convnormactivation", "conv2dnormactivation"), "sequential"),
    "conv2dsameexport": "conv2dsame",
    "swish": "silu",
}
IDENTITY_CLASS = re.compile(r"identity|\w*dropout(\dd|withindices)?|droppath|dropblock2d|stochasticdepth")
OUTPUT_ACTIVATIONS = ("softmax", "logsoftmax", "sigmoid")
# Attributes that affect only training or speed, or that the tensors' shapes determine.
IGNORED_ATTRIBUTE = re.compile(
    r"_\w+|\w*drop\w*|\w+_prob|training|inplace|momentum|track_running_stats|affine|fused_attn|\w*fast_norm"
    r"|grad_checkpointing|memory_efficient|num_classes|in_chans|(in|out)_(channels|features)"
    r"|(dynamic|strict)_img_size|flatten|num_features|head_hidden_size"
)
# Arguments that affect only training or speed, or that the tensors and the preprocessing determine.
IGNORED_ARGUMENT = re.compile(
    r"\w*drop\w*_rate|bn_momentum|zero_init_last|weight_init|head_init_scale|scriptable|exportable"
    r"|img_size|dynamic_img_size|strict_img_size|in_chans|num_classes"
)
NORMALIZATION_KEY = re.compile(r"(?:^|[._])(?<!running_)(mean|std)$")
ATTRIBUTE_DEFAULTS = {"approximate": "none"}  # torch's GELU has this attribute, and timm's does not


def is_pickled_module(value: Any) -> TypeGuard[PickledObject]:
    return isinstance(value, PickledObject) and isinstance(value.get("_modules"), dict)


def get_package(module: Module) -> str:
    module_name = module.module_name if isinstance(module, PickledObject) else type(module).__module__
    return module_name.partition(".")[0]


def check_model_arguments(arguments: Mapping[str, Any], stock: nn.Module, source_name: str) -> None:
    """Raise `SistaError` if one of the `timm.create_model` `arguments` would change `stock`."""
    for name, value in arguments.items():
        if not IGNORED_ARGUMENT.fullmatch(str(name)) and not _is_stock_value(name, value, stock):
            raise SistaError(
                f"{source_name} was built with {name}={value!r}, and only stock architectures are supported. "
                "Train the model without that argument."
            )


def _is_stock_value(name: str, value: Any, stock: nn.Module) -> bool:
    if name == "global_pool":
        # timm's models keep the pooling type in one of several attributes.
        owners = (stock, getattr(stock, "head", None))
        pools = [getattr(owner, attribute, None) for owner in owners for attribute in ("global_pool", "pool_type")]
        pool_types = [getattr(pool, "pool_type", pool) for pool in pools]
        stock_types = [_normalize_pool_type(pool_type) for pool_type in pool_types if isinstance(pool_type, str)]
        return _normalize_pool_type(value) in (stock_types or ["avg"])
    if name == "bn_eps":
        return all(layer.eps == value for layer in stock.modules() if isinstance(layer, nn.BatchNorm2d))
    return value is None


def _normalize_pool_type(pool_type: Any) -> str:
    return "avg" if pool_type == "fast" else str(pool_type).removeprefix("fast")


def check_pickled_model(entries: Entries, prefix: str, classifier: Classifier, source_name: str) -> None:
    """Compare the module at `prefix` and its wrappers with `classifier`. A state dict always passes.

    Raise `ArchitectureMismatchError` if it is from another library, and `SistaError` if a layer differs.
    """
    path = prefix.removesuffix(".")
    model = entries.get(path)
    if not is_pickled_module(model):
        return
    spec = classifier.spec
    if get_package(model) in set(LIBRARIES) - {spec.library}:
        raise ArchitectureMismatchError(f"it is a {get_package(model)} model")
    network = classifier.network
    with network.restore_head() if isinstance(network, TorchvisionNet) else nullcontext(network) as stock:
        difference = next(_find_differences(entries, path, stock), None)
    if difference:
        raise SistaError(
            f"{source_name} differs from {spec.library}'s {spec.architecture}: {difference}. Only stock "
            "architectures are supported. Check `arch` and `size`. If the difference does not change the "
            "outputs, save the model's state_dict() and import that."
        )


def check_wrapper_normalization(entries: Entries, prefix: str, classifier: Classifier, source_name: str) -> None:
    """Raise `UsageError` if the wrapper of the network at `prefix` has another per-channel mean or std."""
    wrapper_path = prefix.removesuffix(".").rpartition(".")[0]
    is_wrapper_pickled = is_pickled_module(entries.get(wrapper_path))
    for key, value in entries.items():
        match = NORMALIZATION_KEY.search(key)
        is_in_wrapper = key.startswith(wrapper_path) and not key.startswith(prefix)
        if not match or not is_in_wrapper or any(section in key for section in TIMM_CONFIG_KEYS):
            continue
        if is_wrapper_pickled and isinstance(value, list | tuple) and set(map(type, value)) <= {int, float}:
            value = torch.tensor(value).reshape(-1, 1, 1)
        if not isinstance(value, Tensor) or not (value.numel() == 3 or (value.numel() == 1 and value.ndim > 2)):
            continue  # not per channel
        statistic = match[1]
        saved_values = value.flatten().float() / (255 if value.max() > 1 else 1)
        actual_values = torch.tensor(getattr(classifier.spec.preprocessing, statistic)).float()
        if not torch.allclose(saved_values, actual_values, atol=2e-3):
            option = ",".join(f"{number:.4g}" for number in saved_values.tolist())
            raise UsageError(
                f"{source_name} normalizes its input with {key}, which differs from the preprocessing. "
                f"Use `{statistic}='{option}'`."
            )


def _find_differences(entries: Entries, path: str, stock: nn.Module) -> Iterator[str]:
    """Describe how the pickled module at `path`, and the modules that wrap it, differ from `stock`."""
    head = stock.get_submodule(next(reversed(stock.state_dict())).rpartition(".")[0])
    yield from _compare_modules(entries[path], stock, path, head, is_root=True)
    while path:
        path, _, child_name = path.rpartition(".")
        if is_pickled_module(wrapper := entries.get(path)):
            yield from _check_wrapper(wrapper, path, child_name)


def _compare_modules(saved: Module, stock: Module, path: str, head: nn.Module, is_root: bool = False) -> Iterator[str]:
    if _get_class_key(saved) != _get_class_key(stock):
        yield f"{path or 'the model'} is {_get_class_name(saved)}, expected {_get_class_name(stock)}"
        return
    yield from _check_forward(saved, path, _get_attributes(stock))
    saved_attributes = ATTRIBUTE_DEFAULTS | _get_attributes(saved)
    for name, expected in (ATTRIBUTE_DEFAULTS | _get_attributes(stock)).items():
        # Other library versions have other attributes, so only the common ones are compared.
        if name in saved_attributes and not IGNORED_ATTRIBUTE.fullmatch(name):
            yield from _compare_values(saved_attributes[name], expected, _join_path(path, name))
    saved_children = _get_children(saved)
    stock_children = _get_children(stock)
    for name in stock_children | saved_children:
        if is_root and not hasattr(stock, name) and not isinstance(stock, nn.Sequential):
            continue  # the stock forward method never calls it
        child_path = _join_path(path, name)
        saved_layers = _list_layers(saved_children.get(name), child_path)
        stock_layers = _list_layers(stock_children.get(name), child_path)
        yield from _compare_layers(saved_layers, stock_layers, child_path, head)


def _compare_layers(saved: Layers, stock: Layers, path: str, head: nn.Module) -> Iterator[str]:
    if stock and stock[-1][1] is head:
        if saved and _is_output_activation(saved[-1][1]):
            saved = saved[:-1]
        if len(stock) == 1 and len(saved) == 2 and _get_class_key(saved[0][1]) == "flatten":
            saved = saved[1:]  # the head's input is already flat
    for (layer_path, saved_layer), (_, stock_layer) in zip(saved, stock, strict=False):
        yield from _compare_modules(saved_layer, stock_layer, layer_path, head)
    if len(saved) > len(stock):
        layer_path, layer = saved[len(stock)]
        yield f"{layer_path} is an extra {_get_class_name(layer)}"
    elif len(saved) < len(stock):
        yield f"{path} is missing its {_get_class_name(stock[len(saved)][1])}"


def _compare_values(actual: Any, expected: Any, path: str) -> Iterator[str]:
    if inspect.isroutine(expected) and isinstance(actual, type) and issubclass(actual, PickledObject):
        actual = actual.class_name
        expected = expected.__qualname__
    if _is_literal(expected) and _normalize_value(actual) != _normalize_value(expected):
        yield f"{path} is {repr(actual) if _is_literal(actual) else 'an object'}, expected {expected!r}"


def _check_wrapper(wrapper: PickledObject, path: str, network_name: str) -> Iterator[str]:
    """Describe the layers that `wrapper` applies in addition to its child `network_name`."""
    yield from _check_forward(wrapper, path)
    is_sequential = _get_class_key(wrapper) == "sequential"
    is_after_network = not is_sequential
    for name, child in _get_children(wrapper).items():
        if name == network_name:
            is_after_network = True
            continue
        for layer_path, layer in _list_layers(child, _join_path(path, name)):
            class_name = _get_class_name(layer)
            is_torch_layer = get_package(layer) == "torch" and not _get_children(layer)
            is_applied = is_sequential or (is_torch_layer and not class_name.endswith("Loss"))
            has_mean = "mean" in _get_attributes(layer) or "mean" in _get_attributes(layer).get("_buffers", ())
            is_normalization = has_mean and re.search(r"Normali[sz]\w+$", class_name)
            if is_applied and not is_normalization and not (is_after_network and _is_output_activation(layer)):
                yield f"{layer_path} is an extra {class_name}"


def _check_forward(module: Module, path: str, stock_attributes: Container[str] = ()) -> Iterator[str]:
    if _has_hooks(module):
        yield f"{path or 'the model'} has a forward hook"
    for name, value in _get_attributes(module).items():
        is_method = str(name).startswith(("forward", "_forward_impl")) and not _is_literal(value)
        if is_method and name not in stock_attributes:
            yield f"{_join_path(path, name)} is replaced"


def _list_layers(module: Module | None, path: str) -> Layers:
    """Return the layers that `module` applies in eval mode, with each Sequential expanded."""
    if module is None or (IDENTITY_CLASS.fullmatch(_get_class_key(module)) and not _has_hooks(module)):
        return []
    if _get_class_key(module) != "sequential" or _has_hooks(module):
        return [(path, module)]
    children = _get_children(module).items()
    return [layer for name, child in children for layer in _list_layers(child, _join_path(path, name))]


def _is_output_activation(module: Module) -> bool:
    return _get_class_key(module) in OUTPUT_ACTIVATIONS and _get_attributes(module).get("dim") in (None, 1, -1)


def _has_hooks(module: Module) -> bool:
    return any(map(_get_attributes(module).get, ("_forward_hooks", "_forward_pre_hooks")))


def _get_attributes(module: Module) -> dict[str, Any]:
    return dict(module) if isinstance(module, PickledObject) else vars(module)


def _get_children(module: Module) -> dict[str, Module]:
    children = _get_attributes(module).get("_modules", {})
    return {name: child for name, child in children.items() if isinstance(child, nn.Module | PickledObject)}


def _get_class_name(module: Module) -> str:
    """Return the class name, qualified with its package unless that is torch or one of `LIBRARIES`."""
    name = module.class_name if isinstance(module, PickledObject) else type(module).__qualname__
    return name if get_package(module) in ("torch", *LIBRARIES) else f"{get_package(module)}.{name}"


def _get_class_key(module: Module) -> str:
    name = _get_class_name(module).lower()
    return CLASS_ALIASES.get(name, name)


def _is_literal(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_literal, value))
    return type(value) in (bool, *SCALAR_TYPES)


def _normalize_value(value: Any) -> Any:
    """Make equivalent forms equal, such as a stride of 2, (2, 2) and [2, 2]."""
    if not isinstance(value, list | tuple):
        return value if _is_literal(value) else NotImplemented
    items = [_normalize_value(item) for item in value]
    return items[0] if len(items) == 2 and items[0] == items[1] else items


def _join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
