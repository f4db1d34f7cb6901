"""Importing a timm or torchvision classifier from a checkpoint or a published model."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import timm
import torch

from sista_edge.errors import SistaError, UsageError, format_command, get_first_line
from sista_edge.runtime.bundle.specs import ClassifierSpec, Preprocessing
from sista_edge.runtime.data.image_ops import LUMA_WEIGHTS
from sista_edge.runtime.importers import hub, metadata, stock_checks, weights
from sista_edge.runtime.importers.checkpoint import Entries
from sista_edge.runtime.importers.class_names import ClassOption, SavedClasses, resolve_classes
from sista_edge.runtime.importers.metadata import Architecture, parse_architecture
from sista_edge.runtime.importers.preprocessing import resolve_preprocessing
from sista_edge.runtime.importers.stock_checks import get_package, is_pickled_module
from sista_edge.runtime.importers.weights import ArchitectureMismatchError, StateDict, filter_tensors
from sista_edge.runtime.models.backbones import TorchvisionNet, find_model_libraries, get_size_arguments
from sista_edge.runtime.models.classifier import Classifier

LUMA_KERNEL = torch.tensor(LUMA_WEIGHTS)[:, None, None]  # Pillow's conversion from RGB to grayscale
TRAINING_STATE_KEY = re.compile(r"loss|criterion|\w*metric|n_averaged")  # saved by training wrappers


@dataclass(frozen=True)
class ClassifierOptions:
    """The options that supply or override the metadata saved with a classifier."""

    arch: str | None = None
    classes: ClassOption | None = None
    preprocessing: Mapping[str, Any] = field(default_factory=dict)  # by field name of `Preprocessing`


DEFAULT_OPTIONS = ClassifierOptions()


@dataclass(frozen=True)
class ClassifierSource:
    """Checkpoint entries, and the classifier that they are expected to contain."""

    name: str  # for messages
    entries: Entries
    architecture: Architecture
    settings: dict[str, Any]  # timm's `pretrained_cfg`, or empty if none was saved
    model_arguments: Mapping[str, Any]  # for `timm.create_model`
    class_names: tuple[str, ...]
    overrides: Mapping[str, Any]  # of the preprocessing


def read_published_classifier(name: str, options: ClassifierOptions) -> Classifier:
    """Read the timm name, hub id or model directory `name`."""
    if not hub.is_published(name):
        raise SistaError(f"'{name}' is not a file, a bundle, a timm name or a hub id. Try resnet50.a1_in1k.")
    if options.arch:
        raise UsageError(f"`arch` applies only to a checkpoint file, not to '{name}'. Omit it.")
    model = hub.read_published(name)
    default_names = model.get_class_names()
    if not default_names:
        command = format_command("train", "DATA", classifier=name)
        raise SistaError(f"{name} is a backbone with no classes. Run: {command}")
    class_names = resolve_classes(options.classes, SavedClasses(model.get_label_names()), name) or default_names
    architecture = replace(parse_architecture(model.architecture), tag="", library="timm")
    source = ClassifierSource(
        name, model.entries, architecture, model.settings, model.model_arguments, class_names, options.preprocessing
    )
    return _load_classifier(source)


def read_saved_classifier(
    entries: Entries, name: str, sha256: str, options: ClassifierOptions
) -> tuple[Classifier, tuple[str, ...]]:
    """Return the classifier in the checkpoint `name`, and a note unless a known training script wrote it."""
    config = metadata.read_pretrained_config(entries)
    saved_architecture = metadata.read_architecture(entries) or metadata.detect_torchvision_weights(sha256)
    architecture = _choose_architecture(options.arch, saved_architecture, config)
    class_names = resolve_classes(options.classes, metadata.read_saved_classes(entries), name)
    if architecture is None or not class_names:
        examples = {"`arch='resnet50'`": architecture, "`classes='cat,dog'`": class_names}
        missing_options = " and ".join(example for example, value in examples.items() if not value)
        raise UsageError(f"{name} has incomplete metadata. Specify it, as in {missing_options}.")
    matches_config = config.get("architecture") == architecture.name and architecture.tag in ("", config.get("tag"))
    settings = config if matches_config and architecture.library != "torchvision" else {}
    arguments = metadata.read_model_arguments(entries)
    source = ClassifierSource(name, entries, architecture, settings, arguments, class_names, options.preprocessing)
    classifier = _load_classifier(source)
    # Two architectures can have the same tensors, as efficientnet_b0 and tf_efficientnet_b0 do.
    if saved_architecture and saved_architecture.name != architecture.name:
        with suppress(ArchitectureMismatchError):
            _load_classifier(replace(source, architecture=replace(saved_architecture, tag="")))
            raise UsageError(f"{name} was saved from {saved_architecture}, and `arch` is {options.arch}. Omit `arch`.")
    if metadata.detect_training_library(entries):
        return classifier, ()
    note = "The checkpoint may not record its training preprocessing. Check the accuracy with eval."
    if classifier.spec.library == "timm" and not settings and len(architecture.list_libraries()) > 1:
        note += f" For torchvision's defaults, use `arch='torchvision:{architecture}'`."
    return classifier, (note,)


def load_backbone(classifier: Classifier, published: hub.PublishedModel) -> None:
    """Load `published`, except its head, into `classifier`. timm resizes a transformer's position embedding."""
    name = published.architecture
    overlay = {"state_dict": filter_tensors(published.entries), "num_classes": published.settings.get("num_classes", 0)}
    arguments = get_size_arguments(name, classifier.spec.preprocessing.size)
    try:
        backbone = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0, **arguments)
    except (AssertionError, KeyError, RuntimeError) as error:
        raise SistaError(f"The pretrained weights do not match {name}: {get_first_line(error)}") from error
    classifier.network.load_state_dict(backbone.state_dict(), strict=False)


def _choose_architecture(arch: str | None, saved: Architecture | None, config: dict[str, Any]) -> Architecture | None:
    """Return `arch`, else `saved`, else the one in `config`. An untagged `arch` keeps the tag of `saved`."""
    if not arch:
        return saved or (parse_architecture(str(config["architecture"])) if config else None)
    architecture = parse_architecture(arch)
    if saved and saved.name == architecture.name and not architecture.tag:
        libraries = saved.list_libraries()
        if libraries and architecture.library in ("", *libraries):
            return replace(saved, library=architecture.library or saved.library)
    return architecture


def _load_classifier(source: ClassifierSource) -> Classifier:
    """Load `source` into the first library's network that it matches, frozen, or raise `ArchitectureMismatchError`."""
    architecture = source.architecture
    libraries = architecture.require_libraries()
    # A pickled model loads into its own library, even if another library's tag sets the preprocessing.
    pickled_packages = {get_package(value) for value in source.entries.values() if is_pickled_module(value)}
    pickled_libraries = [name for name in find_model_libraries(architecture.name) if name in pickled_packages]
    mismatches = []
    for library in dict.fromkeys(pickled_libraries + libraries):
        classifier = _create_classifier(source, library, library if library in libraries else libraries[0])
        stock_checks.check_model_arguments(source.model_arguments, classifier.network, source.name)
        try:
            for prefix in _load_weights(classifier, source.entries):
                stock_checks.check_pickled_model(source.entries, prefix, classifier, source.name)
                stock_checks.check_wrapper_normalization(source.entries, prefix, classifier, source.name)
        except ArchitectureMismatchError as error:
            mismatches.append(f"{library}'s {architecture.name} ({error})")
        else:
            classifier.check_input_size()
            return classifier.requires_grad_(False).eval()
    raise ArchitectureMismatchError(
        f"{source.name} does not match {' or '.join(mismatches)}. Check `arch`, `classes` and `size`."
    )


def _create_classifier(source: ClassifierSource, library: str, settings_library: str) -> Classifier:
    """Create `library`'s network with random weights. `settings_library` supplies default preprocessing."""
    defaults = source.settings or source.architecture.get_default_settings(settings_library)
    try:
        settings = metadata.read_data_settings(source.entries, defaults)
        preprocessing = resolve_preprocessing(settings, source.overrides)
        return Classifier(ClassifierSpec(source.architecture.name, source.class_names, preprocessing, library=library))
    except (AssertionError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot import {source.name}: {get_first_line(error).rstrip('.')}.") from error


def _load_weights(classifier: Classifier, entries: Entries) -> list[str]:
    """Load the weights of `classifier`, and return the prefix of each copy of its network in `entries`."""
    network = classifier.network
    to_library_key = network.to_torchvision_key if isinstance(network, TorchvisionNet) else str
    expected_state = {to_library_key(key): tensor for key, tensor in network.state_dict().items()}
    prefixes = _find_network_prefixes(entries, expected_state)
    saved_state = filter_tensors(weights.select_network(entries, prefixes))
    buffer_keys = {to_library_key(key) for key, _ in network.named_buffers()}  # non-persistent ones too
    unused_keys = buffer_keys.union(filter(TRAINING_STATE_KEY.match, saved_state)) - expected_state.keys()
    state = {key: tensor for key, tensor in saved_state.items() if key not in unused_keys}
    _convert_head(state, expected_state, len(classifier.spec.classes))
    _convert_grayscale_input(state, expected_state, classifier.spec.preprocessing)
    state = weights.convert_state_dict(state, expected_state)
    network.load_state_dict({key: state[to_library_key(key)] for key in network.state_dict()})
    return prefixes


def _find_network_prefixes(entries: Entries, expected_state: StateDict) -> list[str]:
    """Return the prefixes under which `entries` has the most keys of `expected_state`."""
    anchor_key = next(iter(expected_state))
    prefixes = weights.find_prefixes(entries, anchor_key)
    if not prefixes:
        raise ArchitectureMismatchError(f"missing tensor {anchor_key}")
    match_counts = {prefix: sum(prefix + key in entries for key in expected_state) for prefix in prefixes}
    return [prefix for prefix in prefixes if match_counts[prefix] == max(match_counts.values())]


def _convert_head(state: StateDict, expected_state: StateDict, class_count: int) -> None:
    """In `state`, unwrap a head nested in a Sequential, and expand one binary logit z to (-z/2, z/2)."""
    head_name = next(reversed(expected_state)).rpartition(".")[0]
    container_name = re.sub(r"\.\d+$", "", head_name)
    extra_keys = state.keys() - expected_state.keys()
    nested_layers = {key.rpartition(".")[0] for key in extra_keys if re.match(rf"{container_name}\.[\d.]+\w+$", key)}
    saved_head_name = nested_layers.pop() if len(nested_layers) == 1 else head_name
    for parameter in ("weight", "bias"):
        key = f"{head_name}.{parameter}"
        saved_key = f"{saved_head_name}.{parameter}"
        if key not in state and saved_key in state:
            state[key] = state.pop(saved_key)
        if key not in state or state[key].ndim == 0:
            continue  # `convert_state_dict` reports it
        output_count = len(state[key])
        if output_count == 1 and class_count == 2:
            state[key] = torch.cat([-state[key], state[key]]) / 2
        elif output_count != class_count:
            raise ArchitectureMismatchError(f"the head has {output_count} outputs for {class_count} class names")


def _convert_grayscale_input(state: StateDict, expected_state: StateDict, preprocessing: Preprocessing) -> None:
    """In `state`, fold the RGB-to-grayscale conversion into a first convolution that has 1 input channel."""
    key = next((key for key, tensor in expected_state.items() if tensor.ndim == 4 and tensor.shape[1] == 3), "")
    if key not in state or state[key].ndim != 4 or state[key].shape[1] != 1:
        return
    if len(set(preprocessing.mean)) > 1 or len(set(preprocessing.std)) > 1:
        raise UsageError("The classifier takes grayscale images. Set `mean` and `std` to its single training values.")
    state[key] = state[key] * LUMA_KERNEL
