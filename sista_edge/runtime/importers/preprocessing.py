"""Deriving a `Preprocessing` from timm's data configuration and the import options."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from timm.data.config import resolve_data_config

from sista_edge.errors import SistaError, UsageError
from sista_edge.runtime.bundle.specs import Preprocessing

type ChannelValues = str | float | Sequence[float]

TIMM_CONFIG_KEYS = ("pretrained_cfg", "default_cfg")


def parse_preprocessing_overrides(*, squash: bool, **fields: Any) -> dict[str, Any]:
    """Parse the `fields` of `Preprocessing` that are not None. `squash` also makes `crop` default to 1."""
    overrides = {name: value for name, value in fields.items() if value is not None}
    overrides |= {name: _parse_channel_values(name, overrides[name]) for name in ("mean", "std") if name in overrides}
    return {"crop": 1.0, "keep_aspect": False, **overrides} if squash else overrides


def _parse_channel_values(parameter: str, option: ChannelValues) -> tuple[float, ...]:
    """Return one value per RGB channel. Raise `UsageError` for `parameter` if `option` is invalid."""
    items = option.strip("()[] ").replace(",", " ").split() if isinstance(option, str) else option
    try:
        values = tuple(map(float, items)) if isinstance(items, Sequence) else (items,)
    except ValueError:
        values = ()
    if len(values) not in (1, 3) or not all(0 <= value <= 1 for value in values):
        raise UsageError(
            f"`{parameter}` must be one or three numbers from 0 to 1, such as 0.485,0.456,0.406, not {option!r}."
        )
    return values * (3 // len(values))


def parse_input_size(size: Any) -> tuple[int, ...] | None:
    """Return (channels, height, width) from a side length, (height, width) or (channels, height, width)."""
    dimensions = [size, size] if isinstance(size, int) else size
    if not isinstance(dimensions, list | tuple) or len(dimensions) not in (2, 3):
        return None
    return (3, *dimensions)[-3:] if all(isinstance(length, int) for length in dimensions) else None


def compute_crop_fraction(size: int, resize_size: int) -> float:
    """Return `size / resize_size`, rounded down so that dividing `size` by it gives `resize_size` again."""
    return math.floor(1e6 * size / resize_size) / 1e6


def resolve_preprocessing(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> Preprocessing:
    """Convert `settings`, a timm `pretrained_cfg`, and apply `overrides`, keyed by `Preprocessing` field."""
    config = resolve_data_config(pretrained_cfg=dict(settings))
    _, height, width = config["input_size"]
    if height != width and "size" not in overrides:
        raise SistaError(f"This model takes {height}×{width} images. Only square inputs are supported.")
    padding_message = (
        "This model takes padded images ({}), which is not supported. "
        "To resize without padding, import it with {}, and check its accuracy with eval."
    )
    if config["crop_mode"] not in ("center", "squash") and "keep_aspect" not in overrides:
        raise SistaError(padding_message.format(f"crop_mode={config['crop_mode']}", "`squash=True`"))
    if config["crop_pct"] > 1 and "crop" not in overrides:
        raise SistaError(padding_message.format(f"crop_pct={config['crop_pct']:g}", "`crop=1`"))
    fields = {
        "size": height,
        "crop": float(config["crop_pct"]),
        "keep_aspect": config["crop_mode"] == "center",
        "interpolation": config["interpolation"],
    }
    for key in ("mean", "std"):
        fields[key] = tuple(config[key]) * (3 // len(config[key]))
        if max(fields[key]) > 1 and key not in overrides:
            raise SistaError(f"The saved {key}, {config[key]}, is not for pixels from 0 to 1. Set `mean` and `std`.")
    return Preprocessing(**{**fields, **overrides})
