"""Published timm models: by name, by Hugging Face id, or in a directory with the hub's layout."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import constants as hub_constants
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

from sista_edge.errors import SistaError, get_first_line
from sista_edge.runtime.importers.checkpoint import Entries, read_checkpoint
from sista_edge.runtime.importers.class_names import ClassListError, sort_class_names
from sista_edge.runtime.importers.preprocessing import parse_input_size

CONFIG_FILE = "config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
LABEL_KEYS = ("label_names", "labels", "id2label")  # timm's key, its legacy key, and that of Transformers
MAX_TIMEOUT_SECONDS = 24 * 3600
HUB_ID = re.compile(r"(?:hf[-_]hub:|https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?/?")


@dataclass(frozen=True)
class PublishedModel:
    architecture: str
    entries: Entries
    settings: dict[str, Any]  # timm's `pretrained_cfg`
    model_arguments: dict[str, Any] = field(default_factory=dict)  # for `timm.create_model`

    @property
    def class_count(self) -> int:
        return self.settings.get("num_classes") or 0

    def get_label_names(self) -> tuple[str, ...]:
        """Return the class names that the config lists, if any."""
        names = self.settings.get("label_names") or ()
        if isinstance(names, dict) and not all(isinstance(value, int) for value in names.values()):
            # timm allows gaps in a map from index to name.
            default_names = {str(index): str(index) for index in range(self.class_count)}
            names = default_names | {str(index): name for index, name in names.items()}
        try:
            return tuple(sort_class_names(names))
        except ClassListError as error:
            raise SistaError(f"The label_names in {CONFIG_FILE} are invalid: {error}.") from error

    def get_class_names(self) -> tuple[str, ...]:
        """Return the config's names, else ImageNet's, else the indices. Empty for a model with no head."""
        if names := self.get_label_names():
            return names
        if (subset := infer_imagenet_subset(self.settings)) is None:
            return tuple(map(str, range(self.class_count)))
        imagenet = ImageNetInfo(subset)
        labels = {synset: imagenet.label_name_to_description(synset) for synset in imagenet.label_names()}
        counts = Counter(labels.values())  # some synsets have the same description, such as "crane"
        return tuple(label if counts[label] == 1 else f"{label} ({synset})" for synset, label in labels.items())


def is_published(source: str) -> bool:
    return timm.is_model(source) or (Path(source) / CONFIG_FILE).is_file() or bool(HUB_ID.fullmatch(source))


def read_published(source: str) -> PublishedModel:
    """Read the model directory, hub id or timm name `source`. The last two are downloaded."""
    if (Path(source) / CONFIG_FILE).is_file():
        return _read_repository(source, Path(source).joinpath)
    if match := HUB_ID.fullmatch(source):
        return _read_repository(source, partial(_download_file, match[1], match[2]))
    architecture = source.split(".")[0]
    names = timm.list_pretrained(f"{architecture}.*")
    if not names or (source != architecture and source not in names):
        hint = f"Try {', '.join(names[:3])}." if names else "Use a checkpoint file with `arch` and `classes`."
        raise SistaError(f"timm has no pretrained weights for '{source}'. {hint}")
    with _translate_download_errors(source):
        network: Any = timm.create_model(source, pretrained=True)
    return PublishedModel(architecture, network.state_dict(), network.pretrained_cfg)


def _read_repository(source: str, get_path: Callable[[str], Path | None]) -> PublishedModel:
    """Read a model in the hub's layout. `get_path` maps a file name to its local path, or to None."""

    def find_file(*names: str) -> Path:
        for path in map(get_path, names):
            if path and path.is_file():
                return path
        raise SistaError(f"{source} has no {' or '.join(names)}, so it is not a timm model.")

    try:
        config = json.loads(find_file(CONFIG_FILE).read_bytes())
        architecture = config["architecture"]
    except (KeyError, TypeError, ValueError):
        raise SistaError(
            f"{source} is not a timm model: its {CONFIG_FILE} names no timm architecture. "
            "Transformers models are not supported, but the hub's timm organization has most of them."
        ) from None
    pretrained_config = config.get("pretrained_cfg") or {}
    settings = pretrained_config | config
    labels = (section.get(key) for section in (config, pretrained_config) for key in LABEL_KEYS)
    settings["label_names"] = next((names for names in labels if names and not isinstance(names, str)), None)
    arguments = {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
    arguments |= config.get("model_args") or {}
    if settings.get("fixed_input_size") and (input_size := parse_input_size(arguments.get("img_size"))):
        settings["input_size"] = input_size
    return PublishedModel(architecture, read_checkpoint(find_file(*WEIGHT_FILES)), settings, arguments)


def _download_file(repository: str, revision: str | None, name: str) -> Path | None:
    with _translate_download_errors(repository):
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except hub_errors.LocalEntryNotFoundError:  # no response from the hub
            raise
        except hub_errors.EntryNotFoundError:
            return None


@contextmanager
def _translate_download_errors(name: str) -> Iterator[None]:
    # The HTTP client passes HF_HUB_ETAG_TIMEOUT to poll(), which overflows at 2**31 milliseconds.
    hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    try:
        yield
    except Exception as error:  # the HTTP libraries' errors have no common base class
        raise SistaError(
            f"Cannot download '{name}': {get_first_line(error).rstrip('.')}. Check the name and the network, "
            f"or use a directory that contains its {CONFIG_FILE} and {WEIGHT_FILES[0]}."
        ) from error
