"""The specification of each network in a manifest. Torch-free, so that any backend can read a bundle.

The annotations are the schema. msgspec enforces them both in `convert_json` and in each constructor,
which raises ValueError. Cache keys hash the `repr` of a spec, so the decoded types must not change.
"""

import dataclasses
import math
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from sista_edge.options import PruneMode

GAN_SIZES = (32, 64, 128, 256, 512, 1024)
MAX_WIDTH = 2048
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
LIBRARIES = ("timm", "torchvision")
# What a domain gate bypasses for source images: the input adapter, or also the adapted network.
GATE_KINDS = ("adapter", "network")
ENCODER_KINDS = ("psp", "e4e")

type Width = Annotated[int, Meta(ge=1, le=MAX_WIDTH)]
type CameraLevel = Annotated[int, Meta(ge=0, le=2**16 - 1)]
type CameraRange = tuple[CameraLevel, CameraLevel]  # black and white in a camera's 16-bit files
# With `float` alone, msgspec would decode 50 as 50.0.
type Number = int | float
type ChannelValues = Annotated[tuple[Number, ...], Meta(min_length=3, max_length=3)]
type PositiveNumber = Annotated[int, Meta(gt=0)] | Annotated[float, Meta(gt=0)]
type Percentile = Annotated[int, Meta(ge=0, le=100)] | Annotated[float, Meta(ge=0, le=100)]


def format_names(classes: Sequence[str], max_count: int = 20) -> str:
    """Join the first `max_count` of `classes`, with an ellipsis if there are more."""
    separator = "; " if any("," in name for name in classes) else ", "
    return separator.join([*classes[:max_count], "..."] if len(classes) > max_count else classes)


def convert_json[Value](value: object, schema: type[Value]) -> Value:
    """Convert the parsed JSON `value` to `schema`. Raise ValueError if it does not conform."""
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        # The command line would render a name in backticks as a flag.
        message = str(error).replace("`", "")
        raise ValueError(message[0].lower() + message[1:]) from error


def check_keys(fields: Mapping[str, Any] | None, spec: Any) -> None:
    """Raise ValueError for a key of `fields` that `spec` lacks. msgspec ignores a misspelled key."""
    if fields and (unknown_keys := fields.keys() - vars(spec).keys()):
        raise ValueError(f"unknown key {min(unknown_keys)!r}")


def _normalize_floats(value: object) -> object:
    """Convert subclasses of float in `value`, such as `numpy.float64`, which msgspec rejects."""
    if isinstance(value, list | tuple):
        return [float(item) if isinstance(item, float) else item for item in value]
    return float(value) if isinstance(value, float) else value


def _validate_fields(spec: Any, **choices: Collection[str]) -> None:
    """Raise ValueError unless each field of `spec` conforms to its annotation and its `choices`."""
    for field in dataclasses.fields(spec):
        value = getattr(spec, field.name)
        try:
            if field.name in choices and value not in choices[field.name]:
                raise ValueError(f"expected one of {', '.join(choices[field.name])}")
            convert_json(_normalize_floats(value), field.type)  # type: ignore[arg-type]
        except ValueError as error:
            raise ValueError(f"invalid {field.name} {reprlib.repr(value)}: {error}") from error


@dataclass(frozen=True)
class GanSpec:
    """The dimensions of a StyleGAN2, shared by the generator, the discriminator and the encoder."""

    widths: Sequence[Width]  # channels at 4×4, 8×8 and so on up to the image size
    latent_size: Width
    mapping_layers: Annotated[int, Meta(ge=1, le=32)]
    clamp: PositiveNumber | None = None  # NVIDIA's later models clip every activation
    residual_discriminator: bool = True
    classes: Annotated[int, Meta(ge=0, le=100_000)] = 0  # if conditional; independent of the classifier's

    def __post_init__(self) -> None:
        _validate_fields(self)
        if self.size not in GAN_SIZES:
            raise ValueError(f"the generator's size must be 32 to 1024, not 2**{len(self.widths) + 1}")

    @property
    def size(self) -> int:
        return 2 << len(self.widths)

    @property
    def input_size(self) -> int:
        """The length of an input row: a latent, then class scores whose argmax selects the class."""
        return self.latent_size + self.classes

    @property
    def style_count(self) -> int:
        """Rows of a W+ code: 18 at 1024×1024, 8 at 32×32."""
        return 2 * len(self.widths)

    @property
    def batch_size(self) -> int:
        """The sampling batch size: at most 64, and such that the largest activation fits in 64 MB."""
        max_element_count = max(width * (4 << level) ** 2 for level, width in enumerate(self.widths))
        return max(1, min(64, 2**24 // max_element_count))

    @property
    def is_wide(self) -> bool:
        """Whether the 4×4 layer has at least 512 channels, as in the paper's generators."""
        return self.widths[0] >= 512

    def get_style_index(self, depth: float) -> int:
        """Return the style layer at `depth`, which runs from 0 at the 4×4 input to 1 at the image."""
        return round(depth * self.style_count)

    def __str__(self) -> str:
        description = f"StyleGAN2 at {self.size}×{self.size}"
        return f"{description}, with {self.classes} classes" if self.classes else description

    @classmethod
    def create_config_f(cls, size: int) -> Self:
        return cls((512, 512, 512, 512, 512, 256, 128, 64, 32)[: size.bit_length() - 2], 512, 8)

    @classmethod
    def create_tapered(cls, size: int, width: int) -> Self:
        """Return a spec with `width` channels at 4×4, decreasing to `width / 4` at `size`."""
        level_count = size.bit_length() - 2
        scales = (4 ** (-level / (level_count - 1)) for level in range(level_count))
        # Multiples of 8 fill the CPU's vector registers.
        widths = tuple(8 * max(1, round(width * scale / 8)) for scale in scales)
        return cls(widths, latent_size=64 * min(8, max(1, width // 64)), mapping_layers=2)


@dataclass(frozen=True)
class EncoderSpec:
    """An imported encoder. One from `train` takes its dimensions from the generator."""

    kind: str
    style_count: Annotated[int, Meta(ge=8, le=18)]

    def __post_init__(self) -> None:
        _validate_fields(self, kind=ENCODER_KINDS)


@dataclass(frozen=True)
class Preprocessing:
    """A frame is resized to `size / crop`, center-cropped to `size`, scaled to 0..1 and normalized."""

    size: Annotated[int, Meta(ge=8, le=4096)]
    mean: ChannelValues = (0.5, 0.5, 0.5)
    std: ChannelValues = (0.5, 0.5, 0.5)
    crop: Number = 1.0
    keep_aspect: bool = False  # whether the resize sets only the shorter side
    interpolation: str = "bilinear"
    camera_range: CameraRange | None = None

    def __post_init__(self) -> None:
        _validate_fields(self, interpolation=INTERPOLATIONS)
        if not math.isfinite(sum(self.mean) + sum(self.std)) or min(self.std) <= 0:
            raise ValueError(f"expected a finite mean and a positive std, got {self.mean} and {self.std}")
        if not 0.1 <= self.crop <= 1:
            raise ValueError(f"crop must be 0.1 to 1, not {self.crop}")
        if self.camera_range and self.camera_range[0] >= self.camera_range[1]:
            raise ValueError(f"camera_range must be increasing, not {self.camera_range}")

    def with_size(self, size: int) -> Self:
        return replace(self, size=size)

    def __str__(self) -> str:
        region = "middle square" if self.keep_aspect else "whole frame"
        region = region if self.crop == 1 else f"middle {self.crop:.1%} of the {region}"
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        text = f"the {region} at {self.size}×{self.size} ({self.interpolation}), mean {mean}, std {std}"
        return text + (", camera range {}-{}".format(*self.camera_range) if self.camera_range else "")


@dataclass(frozen=True)
class ClassifierSpec:
    architecture: str
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    class_counts: tuple[Annotated[int, Meta(ge=1, le=2**40)], ...] | None = None  # of the training images
    mixture_size: Width | None = None  # the dimension of a Gaussian mixture that replaces the linear head
    library: str = "timm"
    adapter_widths: Annotated[tuple[Width, ...], Meta(min_length=1, max_length=8)] | None = None
    gate: str | None = None  # one of `GATE_KINDS`
    calibrated: bool = False
    network_size: Annotated[int, Meta(ge=1)] | None = None  # to which images are downscaled for the adapted network

    def __post_init__(self) -> None:
        _validate_fields(self, library=LIBRARIES, **({} if self.gate is None else {"gate": GATE_KINDS}))
        # With a colon or a slash, timm would download a model or open a local path.
        if not re.fullmatch(r"\w[\w.-]*", self.architecture):
            raise ValueError(f"architecture must be a bare timm name, not {reprlib.repr(self.architecture)}")
        if not len(set(self.classes)) == len(self.classes) >= 2:
            raise ValueError(f"classes must be two or more distinct names, not {reprlib.repr(self.classes)}")
        if self.class_counts is not None and len(self.class_counts) != len(self.classes):
            raise ValueError(f"expected {len(self.classes)} class_counts, got {len(self.class_counts)}")
        if self.network_size and self.network_size > self.preprocessing.size:
            raise ValueError(f"network_size {self.network_size} exceeds the input size {self.preprocessing.size}")

    @property
    def is_convnet6(self) -> bool:
        return self.architecture == "convnet6"

    def __str__(self) -> str:
        name = self.architecture if self.library == "timm" else f"{self.library}'s {self.architecture}"
        if self.adapter_widths:
            name += " behind an input adapter"
        return f"{name}, with {len(self.classes)} classes: {format_names(self.classes, 5)}"

    def remove_adaptation(self) -> Self:
        """Return the spec of the source classifier."""
        return replace(self, mixture_size=None, adapter_widths=None, gate=None, calibrated=False, network_size=None)

    def with_camera_range(self, camera_range: CameraRange | None) -> Self:
        """Return this spec with `camera_range`, or unchanged if that is None."""
        if not camera_range:
            return self
        return replace(self, preprocessing=replace(self.preprocessing, camera_range=camera_range))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Convert the parsed JSON object `fields`. Raise ValueError if it is invalid."""
        spec = convert_json(fields, cls)
        check_keys(fields["preprocessing"], spec.preprocessing)
        return spec


@dataclass(frozen=True)
class Pruning:
    """The activation pruning of the target generator. `mode` may be passed as a plain string."""

    mode: PruneMode
    percentile: Percentile
    first_layer: Annotated[int, Meta(ge=0, le=16)]

    def __post_init__(self) -> None:
        _validate_fields(self, mode=tuple(PruneMode))
        object.__setattr__(self, "mode", PruneMode(self.mode))


UNPRUNED = Pruning(PruneMode.NONE, 0, 0)
