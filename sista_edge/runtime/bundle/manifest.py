"""The manifest of a bundle, and the file names that it can list. Torch-free."""

import json
from collections.abc import Buffer, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from msgspec import Meta

from sista_edge.errors import BundleError, get_first_line
from sista_edge.options import Precision
from sista_edge.runtime.bundle.specs import ClassifierSpec, EncoderSpec, GanSpec, Pruning, check_keys, convert_json
from sista_edge.runtime.system.hashing import compute_sha256

FORMAT_VERSION = 7
MANIFEST = "manifest.json"
CLASSIFIER = "classifier.safetensors"
SOURCE_CLASSIFIER = "source_classifier.safetensors"
GENERATOR = "generator.safetensors"
TARGET_GENERATOR = "target_generator.safetensors"
DISCRIMINATOR = "discriminator.safetensors"
ENCODER = "encoder.safetensors"
CLASSIFIER_GRAPH = "classifier.onnx"
CLASSIFIER_GRAPHS = {
    Precision.FP32: CLASSIFIER_GRAPH,
    Precision.FP16: "classifier.fp16.onnx",
    Precision.INT8: "classifier.int8.onnx",
}
GENERATOR_GRAPH = "generator.onnx"
SAMPLE_GRID = "samples.png"
SOURCE_GAN = (GENERATOR, DISCRIMINATOR, ENCODER)
WEIGHTS = (CLASSIFIER, SOURCE_CLASSIFIER, TARGET_GENERATOR, *SOURCE_GAN)
GRAPHS = (*CLASSIFIER_GRAPHS.values(), GENERATOR_GRAPH)
# Not listed in the manifest, and safe to delete. Only formats 4 and earlier have the last two.
AUXILIARY_FILES = (SAMPLE_GRID, "preview.png", "report.html")
REPLACEABLE_FILES = {MANIFEST, *WEIGHTS, *GRAPHS, *AUXILIARY_FILES, ".DS_Store", "Thumbs.db"}
MAX_MANIFEST_BYTES = 32_000_000


@dataclass(frozen=True)
class Checksum:
    bytes: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    sha256: str

    @classmethod
    def from_buffer(cls, content: Buffer) -> Self:
        return cls(memoryview(content).nbytes, compute_sha256(content))

    @classmethod
    def from_file(cls, file: Path) -> Self:
        return cls(file.stat().st_size, compute_sha256(file))


@dataclass(frozen=True)
class Manifest:
    classifier: ClassifierSpec | None
    gan: GanSpec | None
    pruning: Pruning | None  # set where there is a target generator
    provenance: tuple[dict[str, Any], ...]  # one record per command, oldest first
    encoder: EncoderSpec | None = None
    files: Mapping[str, Checksum] = field(default_factory=dict)

    def drop_graphs(self) -> Self:
        """Return the manifest with only its weight files, which an export does not change."""
        return replace(self, files={name: self.files[name] for name in self.files if name in WEIGHTS})

    def to_bytes(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2).encode() + b"\n"


@dataclass(frozen=True)
class _Header:
    format_version: int


def read_manifest(directory: Path) -> tuple[Manifest, int]:
    """Return the manifest in `directory` and its format version. Raise BundleError if it is invalid."""
    file = directory / MANIFEST
    try:
        if file.stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"it is over {MAX_MANIFEST_BYTES // 10**6} MB")
        # msgspec's parser rejects a byte order mark, UTF-16, lone surrogates and NaN.
        fields = json.loads(file.read_bytes())
        format_version = convert_json(fields, _Header).format_version
        if format_version > FORMAT_VERSION:
            raise BundleError(
                f"The bundle {directory} has format {format_version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade sista-edge."
            )
        return _convert_manifest(fields), format_version
    except (ValueError, OverflowError, RecursionError) as error:
        raise BundleError(
            f"The bundle {directory} is damaged: {MANIFEST} is not valid ({get_first_line(error)}). "
            "Copy the bundle again."
        ) from error


def _convert_manifest(fields: dict[str, Any]) -> Manifest:
    manifest = convert_json(fields, Manifest)
    if "files" not in fields:  # optional in the constructor only
        raise ValueError("object missing required field files")
    if unknown_names := manifest.files.keys() - {*WEIGHTS, *GRAPHS}:
        raise ValueError(f"it lists the unknown file {min(unknown_names)!r}")
    for key in ("gan", "encoder", "pruning"):
        check_keys(fields.get(key), getattr(manifest, key))
    if manifest.classifier:
        check_keys(fields["classifier"]["preprocessing"], manifest.classifier.preprocessing)
    return manifest


def has_manifest(directory: Path) -> bool:
    """Whether `directory` has a manifest from this package, even a damaged one."""
    file = directory / MANIFEST
    content = file.read_bytes() if file.is_file() and file.stat().st_size <= MAX_MANIFEST_BYTES else b""
    # Other programs also write a manifest.json with a `format_version`.
    return b'"format_version"' in content and b'"classifier"' in content
