"""Collecting the networks of a source bundle from checkpoints, published models and other bundles."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from sista_edge.errors import SistaError
from sista_edge.options import PathLike
from sista_edge.runtime.bundle import manifest
from sista_edge.runtime.bundle.manifest import CLASSIFIER, DISCRIMINATOR, ENCODER, GENERATOR, MANIFEST, Manifest
from sista_edge.runtime.bundle.specs import EncoderSpec
from sista_edge.runtime.bundle.storage import BUILT_IN, Bundle, BundleContents, StoredFile
from sista_edge.runtime.bundle.weights import load_classifier, load_generator, serialize_network
from sista_edge.runtime.importers import classifiers
from sista_edge.runtime.importers.checkpoint import read_checkpoint
from sista_edge.runtime.importers.classifiers import DEFAULT_OPTIONS, ClassifierOptions
from sista_edge.runtime.importers.stylegan import ImportedGan, detect_layout, read_encoder, read_gan
from sista_edge.runtime.models.classifier import Classifier
from sista_edge.runtime.models.generator import Generator
from sista_edge.runtime.models.psp import LATENT_SIZE
from sista_edge.runtime.system.hashing import compute_sha256
from sista_edge.runtime.system.torch_config import CPU

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pkl", ".tar", ".onnx")
ENCODER_MISMATCH_NOTE = "The encoder was trained for another generator, so its codes may be inaccurate."


@dataclass(frozen=True)
class BundleComponents:
    """Some of a bundle's networks, and their files. In `a | b`, the networks of `b` replace those of `a`."""

    classifier: Classifier | None = None
    generator: Generator | None = None
    encoder: EncoderSpec | None = None  # pSp or e4e. An encoder from `train` is only in `contents`
    contents: BundleContents = field(default_factory=dict)
    provenance: tuple[dict[str, Any], ...] = ()  # the records of the source bundles
    checksums: Mapping[str, str] = field(default_factory=dict)  # of the imported checkpoint files
    notes: tuple[str, ...] = ()

    def __or__(self, other: "BundleComponents") -> "BundleComponents":
        contents = dict(self.contents)
        notes = [*self.notes, *other.notes]
        replaces_encoder = ENCODER in other.contents
        if other.generator:
            # A discriminator, and an encoder from `train`, are valid only for their own generator.
            contents.pop(DISCRIMINATOR, None)
            if self.encoder is None:
                contents.pop(ENCODER, None)
            elif not replaces_encoder and _is_different_generator(self.generator, other.generator):
                notes.append(ENCODER_MISMATCH_NOTE)
        new_records = [record for record in other.provenance if record not in self.provenance]
        return BundleComponents(
            classifier=other.classifier or self.classifier,
            generator=other.generator or self.generator,
            encoder=other.encoder if replaces_encoder else self.encoder,
            contents={**contents, **other.contents},
            provenance=(*self.provenance, *new_records),
            checksums={**self.checksums, **other.checksums},
            notes=tuple(dict.fromkeys(notes)),
        )

    def create_manifest(self, record: Mapping[str, Any]) -> Manifest:
        """Return a manifest whose last provenance record is `record` with `checksums` added."""
        return Manifest(
            classifier=self.classifier.spec if self.classifier else None,
            gan=self.generator.spec if self.generator else None,
            pruning=None,
            provenance=(*self.provenance, {**record, **self.checksums}),
            encoder=self.encoder,
        )

    def check_code_shape(self) -> None:
        """Raise `SistaError` if the W+ codes of `encoder` do not fit `generator`."""
        spec = self.generator.spec if self.generator else None
        if self.encoder and spec and (self.encoder.style_count, LATENT_SIZE) != (spec.style_count, spec.latent_size):
            raise SistaError(
                f"The encoder outputs codes of shape {self.encoder.style_count}×{LATENT_SIZE}, and the {spec} expects "
                f"{spec.style_count}×{spec.latent_size}. Use the encoder trained for this generator, or no encoder."
            )


def is_bundle(source: PathLike) -> bool:
    return source == BUILT_IN or (Path(source) / MANIFEST).is_file()


def import_classifier(source: PathLike, options: ClassifierOptions = DEFAULT_OPTIONS) -> BundleComponents:
    """Import from a bundle, a checkpoint file, a timm name, a hub id or a directory in the hub's layout."""
    if is_bundle(source):
        return load_bundle_classifier(Bundle.open(source))
    path = Path(source)
    # A missing file with a checkpoint's suffix must not be requested from the hub.
    if not path.is_file() and path.suffix.lower() not in CHECKPOINT_SUFFIXES:
        return wrap_classifier(classifiers.read_published_classifier(str(source), options))
    entries = read_checkpoint(path)
    sha256 = compute_sha256(path)
    classifier, notes = classifiers.read_saved_classifier(entries, str(source), sha256, options)
    del entries  # free the checkpoint before the network is serialized
    return replace(wrap_classifier(classifier), checksums={"classifier_sha256": sha256}, notes=notes)


def import_generator(source: PathLike) -> BundleComponents:
    """Import from a bundle or a checkpoint file, with the discriminator if `source` has one."""
    if is_bundle(source):
        return _load_bundle_gan(Bundle.open(source))
    path = Path(source)
    components = _wrap_gan(read_gan(read_checkpoint(path), path))
    return replace(components, checksums={"generator_sha256": compute_sha256(path)})


def import_encoder(path: Path, generator: Generator | None) -> BundleComponents:
    """Import the encoder in `path`. If `generator` is None, also import the generator saved with it."""
    entries = read_checkpoint(path)
    encoder = read_encoder(entries, path)
    saved_gan = read_gan(entries, path) if detect_layout(entries) else None
    del entries  # free the checkpoint before the networks are serialized
    components = BundleComponents()
    if saved_gan and generator is None:
        components = _wrap_gan(saved_gan)
    elif saved_gan and _is_different_generator(saved_gan.generator, generator):
        components = BundleComponents(notes=(ENCODER_MISMATCH_NOTE,))
    contents = {ENCODER: serialize_network(encoder)}
    checksums = {"encoder_sha256": compute_sha256(path)}
    return components | BundleComponents(encoder=encoder.spec, contents=contents, checksums=checksums)


def load_bundle_components(bundle: Bundle) -> BundleComponents:
    """Load all the source networks that `bundle` has."""
    components = load_bundle_classifier(bundle) if bundle.manifest.classifier else BundleComponents()
    return components | _load_bundle_gan(bundle, require_generator=False)


def load_bundle_classifier(bundle: Bundle) -> BundleComponents:
    """Load the source classifier of `bundle`. Raise `BundleError` if it has none."""
    file_name = bundle.source_classifier_file
    note = f"{bundle.directory} is adapted. Its source classifier was imported, so adapt the new bundle."
    return BundleComponents(
        classifier=load_classifier(bundle, CPU, file_name),
        contents={CLASSIFIER: StoredFile(bundle, file_name)},
        provenance=_get_source_provenance(bundle),
        notes=(note,) if bundle.is_adapted else (),
    )


def _load_bundle_gan(bundle: Bundle, *, require_generator: bool = True) -> BundleComponents:
    """Load the source generator of `bundle`, with the files of its discriminator and encoder."""
    return BundleComponents(
        generator=load_generator(bundle, CPU) if require_generator or bundle.manifest.gan else None,
        encoder=bundle.manifest.encoder,
        contents=bundle.get_stored_files(*manifest.SOURCE_GAN),
        provenance=_get_source_provenance(bundle),
    )


def wrap_classifier(classifier: Classifier) -> BundleComponents:
    return BundleComponents(classifier=classifier, contents={CLASSIFIER: serialize_network(classifier)})


def _wrap_gan(gan: ImportedGan) -> BundleComponents:
    networks = {GENERATOR: gan.generator, DISCRIMINATOR: gan.discriminator}
    contents = {file_name: serialize_network(network) for file_name, network in networks.items() if network}
    return BundleComponents(generator=gan.generator, contents=contents, notes=gan.notes)


def _get_source_provenance(bundle: Bundle) -> tuple[dict[str, Any], ...]:
    return tuple(record for record in bundle.manifest.provenance if record.get("command") != "adapt")


def _is_different_generator(first: Generator | None, second: Generator | None) -> bool:
    """Compare the learned input constants, which identify a generator. False if either is None."""
    if first is None or second is None:
        return False
    has_same_shape = first.constant.shape == second.constant.shape
    return not (has_same_shape and torch.allclose(first.constant, second.constant, atol=0.01))
