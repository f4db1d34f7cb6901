"""The `inspect` command. Torch-free."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sista_edge.options import PathLike, get_model_name
from sista_edge.runtime.bundle.manifest import ENCODER
from sista_edge.runtime.bundle.specs import ClassifierSpec, GanSpec, Pruning
from sista_edge.runtime.bundle.storage import Bundle


@dataclass(frozen=True)
class InspectionResult:
    folder: Path  # a documented JSON key
    format_version: int
    classifier: ClassifierSpec | None
    generator: GanSpec | None
    encoder: str | None
    pruning: Pruning | None  # of the fine-tuned generator
    adapted: bool
    precisions: tuple[str, ...]  # of the exported classifier graphs
    files: dict[str, int]  # sizes in bytes
    lineage: tuple[dict[str, Any], ...]  # one record per command, oldest first


def inspect(*, model: PathLike | None = None) -> InspectionResult:
    """Describe the bundle `model` and the commands that created it. `verify` checks its files."""
    bundle = Bundle.open(get_model_name(model))
    manifest = bundle.manifest
    default_encoder_kind = "trained" if bundle.has_file(ENCODER) else None
    return InspectionResult(
        folder=bundle.directory,
        format_version=bundle.format_version,
        classifier=manifest.classifier,
        generator=manifest.gan,
        encoder=manifest.encoder.kind if manifest.encoder else default_encoder_kind,
        pruning=manifest.pruning,
        adapted=bundle.is_adapted,
        precisions=tuple(bundle.precisions),
        files={name: checksum.bytes for name, checksum in manifest.files.items()},
        lineage=manifest.provenance,
    )
