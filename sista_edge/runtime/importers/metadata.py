"""A classifier's architecture, class names and preprocessing, from `arch` or saved in its checkpoint."""

import re
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import timm
import torchvision
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from sista_edge.errors import SistaError, UsageError
from sista_edge.runtime.importers.checkpoint import Entries
from sista_edge.runtime.importers.class_names import ClassListError, SavedClasses, sort_class_names
from sista_edge.runtime.importers.preprocessing import TIMM_CONFIG_KEYS, compute_crop_fraction, parse_input_size
from sista_edge.runtime.models.backbones import find_model_libraries

ARCH_PATTERN = re.compile(r"(?:(timm|torchvision):|(?:hf[-_]hub:)?(timm)/)?([^.]*)(?:\.(.*))?", re.DOTALL)
# Prefixes of saved options, in order of precedence.
LIGHTNING_SECTIONS = ("hyper_parameters.", "hyper_parameters.args.", "datamodule_hyper_parameters.")
SECTIONS = ("data_config.", "args.", *LIGHTNING_SECTIONS, "config.", "config.data.", "cfg.", "cfg.data.", "")
ARCHITECTURE_KEYS = ("arch", "architecture", "model_name", "model", "backbone")
CLASS_KEY = re.compile(
    r"(?P<by_index>(idx|id|index)(_to_|2)(class|label|name)(es|s)?)"
    r"|(class|label|name)(es|s)?(_to_|2)(idx|id|index)|(class|label)_?(names|list|map|mapping|labels)"
    r"|class_indices|classes_?|labels|categories",
    re.IGNORECASE,
)
IMAGE_FOLDER_DATASETS = ("torch/image_folder", "torch/folder", "torch/imagenet")
DATASET_PREFIXES = ("torch/", "hfds/", "hfids/", "tfds/", "wds/")
IMAGENET_NORMALIZATION = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}


@dataclass(frozen=True)
class Architecture:
    name: str
    tag: str = ""
    library: str = ""  # empty if either library is allowed

    def __str__(self) -> str:
        return f"{self.name}.{self.tag}" if self.tag else self.name

    def list_libraries(self) -> list[str]:
        """Return the libraries that have this name and tag, timm first."""
        libraries = [library for library in find_model_libraries(self.name) if self.library in ("", library)]
        return [library for library in libraries if not self.tag or self.tag in self.list_tags(library)]

    def list_tags(self, library: str) -> list[str]:
        if library == "timm":
            return [name.partition(".")[2] for name in timm.models.get_arch_pretrained_cfgs(self.name)]
        return list(torchvision.models.get_model_weights(self.name).__members__)

    def require_libraries(self) -> list[str]:
        """Return `list_libraries()`. If it is empty, raise `UsageError` for the name or the tag."""
        if libraries := self.list_libraries():
            return libraries
        if untagged_libraries := replace(self, tag="").list_libraries():
            tags = [tag for library in untagged_libraries for tag in self.list_tags(library) if tag]
            raise UsageError(f"{self.name} has no tag '{self.tag}'. Its tags: {', '.join(tags) or 'none'}.")
        subject = f"{self.library} has no" if self.library else "Neither timm nor torchvision has a"
        raise UsageError(f"{subject} supported model named '{self.name}'. Check `arch`.")

    def get_default_settings(self, library: str) -> dict[str, Any]:
        """Return the preprocessing of the tag's weights, or of the default ones, under timm's keys."""
        if library == "timm":
            config = timm.get_pretrained_cfg(str(self))
            return config.to_dict() if config else {"num_classes": 0}
        transform = torchvision.models.get_model_weights(self.name)[self.tag or "DEFAULT"].transforms()
        (size,) = transform.crop_size
        (resize_size,) = transform.resize_size
        return {
            "input_size": (3, size, size),
            "crop_pct": compute_crop_fraction(size, resize_size),
            "mean": transform.mean,
            "std": transform.std,
            "interpolation": transform.interpolation.value,
        }


def parse_architecture(text: str) -> Architecture:
    """Parse `[LIBRARY:]NAME[.TAG]`, a hub id under `timm/`, or `ResNet50_Weights.IMAGENET1K_V1`."""
    match = ARCH_PATTERN.fullmatch(text)
    assert match is not None
    library_prefix, hub_organization, name, tag = match.groups(default="")
    library = library_prefix or hub_organization
    if name.endswith("_Weights"):
        return Architecture(name.removesuffix("_Weights").lower(), tag, "torchvision")
    if library != "torchvision" and (current_name := timm.models.get_deprecated_models().get(name)):
        name, _, current_tag = current_name.partition(".")
        return Architecture(name, tag or current_tag, "timm")
    return Architecture(name, tag, library)


def detect_torchvision_weights(sha256: str) -> Architecture | None:
    """Return the torchvision weights with the checksum `sha256`. Their URLs end in a prefix of it."""
    for name in torchvision.models.list_models(torchvision.models):
        for weights in torchvision.models.get_model_weights(name):
            match = re.search(r"-([0-9a-f]{8,})\.pth$", weights.url)
            if match and sha256.startswith(match[1]):
                return Architecture(name, weights.name, "torchvision")
    return None


def detect_training_library(entries: Entries) -> str:
    """Return the library whose training script wrote `entries`, or an empty string."""
    has_timm_fields = "version" in entries or _get_option(entries, "model", str) == _get_option(entries, "arch", str)
    if "args.class_map" in entries or ({"arch", "args"} <= entries.keys() and has_timm_fields):
        return "timm"
    return "torchvision" if "args.val_resize_size" in entries or _is_imagenet_example(entries) else ""


def read_architecture(entries: Entries) -> Architecture | None:
    """Return the first saved model name that timm or torchvision has."""
    names = [_get_option(entries, "weights", str), *(_get_option(entries, key, str) for key in ARCHITECTURE_KEYS)]
    for architecture in map(parse_architecture, filter(None, names)):
        in_training_library = replace(architecture, library=detect_training_library(entries))
        if not architecture.library and in_training_library.list_libraries():
            return in_training_library
        if replace(architecture, tag="").list_libraries():
            return architecture
    return None


def read_pretrained_config(entries: Entries) -> dict[str, Any]:
    """Return the `pretrained_cfg` of a pickled timm model, or one saved beside a state dict."""
    for key, value in entries.items():
        if key.rpartition(".")[2] in TIMM_CONFIG_KEYS and isinstance(value, dict) and "architecture" in value:
            return dict(value)
    return {}


def read_model_arguments(entries: Entries) -> dict[str, Any]:
    """Return the keyword arguments that the training script passed to `timm.create_model`."""
    arguments = {
        "global_pool": _get_option(entries, "gp", str) or _get_option(entries, "global_pool", str),
        "bn_eps": _get_option(entries, "bn_eps", float),
        "bn_tf": _get_option(entries, "bn_tf", bool) or None,
    }
    arguments |= _get_option(entries, "model_kwargs", dict) or {}
    return {key: value for key, value in arguments.items() if value is not None}


def read_data_settings(entries: Entries, defaults: dict[str, Any]) -> dict[str, Any]:
    """Return `defaults` updated with the saved preprocessing options, under timm's keys."""
    for key in ("crop_border_pixels", "naflex_loader"):
        if value := _get_option(entries, key, int):
            raise SistaError(f"The checkpoint was trained with {key}={value}, which is not supported.")
    if (mode := _get_option(entries, "input_img_mode", str)) not in (None, "RGB", "L"):
        raise SistaError(f"The checkpoint was trained on {mode} images. Only RGB and L are supported.")
    library = detect_training_library(entries)
    settings = dict(defaults)
    if library == "torchvision":
        settings |= IMAGENET_NORMALIZATION
    if _is_imagenet_example(entries):
        settings |= {"input_size": (3, 224, 224), "crop_pct": 0.875, "interpolation": "bilinear"}
    if "args.eval_crop_ratio" in entries:  # DeiT
        settings |= IMAGENET_NORMALIZATION | {"interpolation": "bicubic"}
    input_size = _read_input_size(entries)
    channel_count = _get_option(entries, "in_chans", int) or read_model_arguments(entries).get("in_chans")
    if library == "timm" and (channel_count == 1 or (input_size and input_size[0] == 1)):
        for key, values in IMAGENET_NORMALIZATION.items():  # timm averages them over the channels
            settings[key] = (fmean(settings.get(key) or values),)
    interpolation = _get_option(entries, "interpolation", str)
    saved = {
        "input_size": input_size,
        "mean": _read_channel_values(entries, "mean"),
        "std": _read_channel_values(entries, "std"),
        "crop_pct": _get_option(entries, "crop_pct", int | float) or _get_option(entries, "eval_crop_ratio", float),
        "crop_mode": _get_option(entries, "crop_mode", str),
        "interpolation": interpolation.lower() if interpolation not in (None, "random") else None,
    }
    if input_size and (resize_size := _get_option(entries, "val_resize_size", int)):
        saved["crop_pct"] = compute_crop_fraction(input_size[-1], resize_size)
    return settings | {key: value for key, value in saved.items() if value}


def read_saved_classes(entries: Entries) -> SavedClasses:
    names_by_key = {}
    for key, value in entries.items():
        parent, _, field = key.rpartition(".")
        match = CLASS_KEY.fullmatch(field)
        if not match or parent.endswith(TIMM_CONFIG_KEYS) or not _is_class_collection(value):
            continue
        if match["by_index"] and isinstance(value, dict):
            value = {index: str(name) if isinstance(name, int) else name for index, name in value.items()}
        try:
            names_by_key[key] = tuple(sort_class_names(value))
        except ClassListError as error:
            return SavedClasses(unknown_order_cause=f"has an invalid {key} ({error})")
    if len(set(names_by_key.values())) > 1:
        return SavedClasses(unknown_order_cause=f"has conflicting class lists in {' and '.join(names_by_key)}")
    # A fine-tuned model keeps the label_names of its pretrained weights, so they come last.
    pretrained_names = read_pretrained_config(entries).get("label_names")
    fallback_names = pretrained_names if isinstance(pretrained_names, list | tuple) else ()
    names = next(iter(names_by_key.values()), tuple(map(str, fallback_names)))
    return replace(_read_directory_order(entries), names=names)


def _read_directory_order(entries: Entries) -> SavedClasses:
    """Return how the training script indexed class directories, following `timm.data.create_dataset`."""
    dataset = (_get_option(entries, "dataset", str) or "").lower()
    if detect_training_library(entries) != "timm" or dataset in IMAGE_FOLDER_DATASETS:
        return SavedClasses()
    if class_map := _get_option(entries, "class_map", str):
        return SavedClasses(unknown_order_cause=f"was trained with --class-map {class_map}")
    if dataset.startswith(DATASET_PREFIXES):
        return SavedClasses(unknown_order_cause=f"was trained with --dataset {dataset}")
    return SavedClasses(uses_timm_order=True)


def _is_class_collection(value: Any) -> bool:
    """False for other values under the same keys, such as a class count or the label of each sample."""
    if isinstance(value, list | tuple):
        return all(isinstance(name, str) for name in value) and len(set(value)) == len(value) > 1
    return isinstance(value, dict) and len(value) > 1 and any(isinstance(item, str | int) for item in value.values())


def _is_imagenet_example(entries: Entries) -> bool:
    """True for the layout of the ImageNet script in pytorch/examples, whose transform is fixed."""
    return "arch" in entries and "args" not in entries and bool({"best_acc1", "best_prec1"} & entries.keys())


def _get_option(entries: Entries, key: str, expected_type: Any) -> Any:
    values = (entries.get(section + key) for section in SECTIONS)
    return next((value for value in values if isinstance(value, expected_type) and value != ""), None)


def _read_input_size(entries: Entries) -> tuple[int, ...] | None:
    """Return (channels, height, width)."""
    sizes = (
        _get_option(entries, "input_size", list | tuple),
        _get_option(entries, "img_size", int | list | tuple),
        _get_option(entries, "image_size", int | list | tuple),
        entries.get("args.input_size"),  # in other sections, an integer is often the head's feature count
        _get_option(entries, "val_crop_size", int),
        read_model_arguments(entries).get("img_size"),
    )
    return next(filter(None, map(parse_input_size, sizes)), None)


def _read_channel_values(entries: Entries, key: str) -> tuple[float, ...] | None:
    values = _get_option(entries, key, list | tuple | Tensor)
    values = values.flatten().tolist() if isinstance(values, Tensor) else values
    if values is None and all(_get_option(entries, name, float) is not None for name in ("mean", "std")):
        values = [_get_option(entries, key, float)]
    if values is None and isinstance(entries.get(f"args.{key}"), float):
        values = [entries[f"args.{key}"]]
    is_valid = values and len(values) in (1, 3) and all(isinstance(value, int | float) for value in values)
    return tuple(values) if is_valid else None
