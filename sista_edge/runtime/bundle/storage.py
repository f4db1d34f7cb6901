"""Reading and writing bundles: a manifest, and the files that it lists. Torch-free."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

from sista_edge.errors import BundleError, SistaError, format_command
from sista_edge.options import Precision
from sista_edge.runtime.bundle import manifest as file_names
from sista_edge.runtime.bundle.manifest import MANIFEST, Checksum, Manifest, has_manifest, read_manifest
from sista_edge.runtime.bundle.specs import CameraRange, ClassifierSpec, GanSpec
from sista_edge.runtime.system import atomic_io

BUILT_IN = "digits"
BUILT_IN_DIRECTORY = Path(__file__).parents[2] / "bundles" / BUILT_IN


@dataclass(frozen=True)
class StoredFile:
    """A file of a bundle, which `write_bundle` copies without loading it into memory."""

    bundle: "Bundle"
    name: str


type BundleContents = Mapping[str, bytes | StoredFile]


@dataclass(frozen=True)
class Bundle:
    directory: Path
    manifest: Manifest
    format_version: int  # of the manifest on disk
    _verified_names: set[str] = field(default_factory=set, compare=False, repr=False)

    @classmethod
    def open(cls, model: str | Path) -> Self:
        """Open `model`. The string "digits" is the built-in bundle; "./digits" or a Path is a directory."""
        directory = BUILT_IN_DIRECTORY if model == BUILT_IN else Path(model)
        if not directory.exists():
            raise BundleError(
                f"There is no bundle at {directory}. Name a bundle directory or '{BUILT_IN}'. "
                "adapt, predict and eval also take a timm name, such as resnet50.a1_in1k."
            )
        if not (directory / MANIFEST).is_file():
            raise BundleError(
                f"{directory} is not a bundle: it has no {MANIFEST}. Use one from train, import or adapt."
            )
        bundle = cls(directory, *read_manifest(directory))
        # Sizes detect a truncated copy cheaply. A checksum is verified when its file is read.
        for name in bundle.manifest.files.keys() & file_names.WEIGHTS:
            bundle._check_size(name)
        return bundle

    @property
    def classifier(self) -> ClassifierSpec:
        if self.manifest.classifier is None:
            raise self.create_missing_error("classifier")
        return self.manifest.classifier

    @property
    def gan(self) -> GanSpec:
        if self.manifest.gan is None:
            raise self.create_missing_error("generator")
        return self.manifest.gan

    def create_missing_error(self, network: str, hint: str = "") -> BundleError:
        """Return the error for a missing `network`, "classifier" or "generator", followed by `hint`."""
        if network == "generator":
            hint += " Only sample, adapt with `method='sista'` and the generator's export need one."
        networks = [name for name in ("classifier", "generator") if self.has_file(f"{name}.safetensors")]
        import_command = format_command("import", model=self.directory, **{network: "FILE"}, out="NEW")
        train_command = format_command("train", "DATA", **dict.fromkeys(networks, self.directory), out="NEW")
        return BundleError(
            f"The bundle {self.directory} has no {network}. "
            f"Add one with '{import_command}', or train one with '{train_command}'.{hint}"
        )

    def with_camera_range(self, camera_range: CameraRange | None) -> Self:
        """Return this bundle with `camera_range` in its in-memory manifest. No file changes."""
        classifier = self.classifier.with_camera_range(camera_range)
        return replace(self, manifest=replace(self.manifest, classifier=classifier))

    def require_classifier(self) -> Self:
        if self.manifest.classifier is None:
            raise self.create_missing_error("classifier")
        return self

    @property
    def is_built_in(self) -> bool:
        return self.directory.resolve() == BUILT_IN_DIRECTORY.resolve()

    @property
    def is_adapted(self) -> bool:
        """Whether the classifier differs from the source classifier, which the guard may have kept."""
        source_checksum = self.manifest.files.get(file_names.SOURCE_CLASSIFIER)
        return source_checksum not in (None, self.manifest.files.get(file_names.CLASSIFIER))

    def has_file(self, name: str) -> bool:
        return name in self.manifest.files

    @property
    def precisions(self) -> list[Precision]:
        """The precisions of the exported classifier graphs, highest first."""
        return [precision for precision, name in file_names.CLASSIFIER_GRAPHS.items() if self.has_file(name)]

    def get_checksum(self, name: str) -> Checksum:
        if not self.has_file(name):
            raise BundleError(f"The bundle {self.directory} has no {name}. {self._get_repair_hint(name)}")
        return self.manifest.files[name]

    def read_file(self, name: str) -> bytes:
        """Return the content of the file `name`, after verifying its checksum."""
        self._check_size(name)
        content = (self.directory / name).read_bytes()
        if Checksum.from_buffer(content) != self.get_checksum(name):
            raise self.create_damage_error(name, "fails its checksum")
        return content

    def verify_file(self, name: str) -> Path:
        """Return the path of the file `name`, after verifying its checksum once, without loading it."""
        if name not in self._verified_names:
            self._check_size(name)
            if Checksum.from_file(self.directory / name) != self.get_checksum(name):
                raise self.create_damage_error(name, "fails its checksum")
            self._verified_names.add(name)
        return self.directory / name

    def get_stored_files(self, *names: str) -> dict[str, StoredFile]:
        """Return those of `names` that the bundle has, verified now so that a command fails early."""
        return {name: StoredFile(self, name) for name in names if self.has_file(name) and self.verify_file(name)}

    @property
    def source_classifier_file(self) -> str:
        return file_names.SOURCE_CLASSIFIER if self.has_file(file_names.SOURCE_CLASSIFIER) else file_names.CLASSIFIER

    def create_damage_error(self, name: str, problem: str) -> BundleError:
        return BundleError(f"The bundle {self.directory} is damaged: {name} {problem}. {self._get_repair_hint(name)}")

    def add_files(self, contents: Mapping[str, bytes]) -> None:
        """Add or replace `contents`. They are unlisted during the change, so the bundle stays valid."""
        with atomic_io.lock_path(self.directory), ExitStack() as renames:
            # Another process may have added graphs or replaced the bundle since it was opened.
            manifest, _ = read_manifest(self.directory)
            if manifest.drop_graphs() != self.manifest.drop_graphs():
                raise BundleError(f"Another run replaced the bundle {self.directory}. Run this again.")
            unchanged = {name: checksum for name, checksum in manifest.files.items() if name not in contents}
            added = {name: Checksum.from_buffer(content) for name, content in contents.items()}
            new_manifest = replace(manifest, files=unchanged | added)
            # Every write precedes every rename, in case the disk is full. The manifest is renamed last.
            for name, content in {MANIFEST: new_manifest.to_bytes(), **contents}.items():
                renames.enter_context(atomic_io.replace_atomically(self.directory / name)).write_bytes(content)
            atomic_io.write_durably(self.directory / MANIFEST, replace(manifest, files=unchanged).to_bytes())

    def _check_size(self, name: str) -> None:
        expected_size = self.get_checksum(name).bytes
        file = self.directory / name
        if not file.is_file():
            raise self.create_damage_error(name, "is missing")
        if file.stat().st_size != expected_size:
            raise self.create_damage_error(name, "has the wrong size")

    def _get_repair_hint(self, name: str) -> str:
        if name not in file_names.GRAPHS:
            return "Copy the bundle again, or recreate it."
        precision = next(iter(name.split(".")[1:-1]), None)  # classifier.int8.onnx has one
        return f"Run: {format_command('export', model=self.directory, precision=precision)}"


def is_bundle_image(path: Path) -> bool:
    """Whether `path` is an auxiliary file of a bundle, and therefore not an input image."""
    return path.name in file_names.AUXILIARY_FILES and (path.parent / MANIFEST).exists()


def check_outside_source(out: Path, source: Path, option: str = "out") -> None:
    """Raise SistaError if `out`, the value of the API parameter `option`, is `source` or inside it."""
    if out.resolve().is_relative_to(source.resolve()):
        raise SistaError(f"Writing {out} would change the source bundle. Choose another `{option}`.")


def check_destination(out: Path, *, force: bool, source: Bundle | None = None, option: str = "out") -> None:
    """Raise SistaError unless `out` is new, or `force` would delete only a bundle other than `source`."""
    atomic_io.check_replaceable(out, force=force, option=option)
    check_outside_source(out, BUILT_IN_DIRECTORY, option)
    if source:
        check_outside_source(out, source.directory, option)
    if not out.exists():
        return
    if not out.is_dir() or (any(out.iterdir()) and not has_manifest(out)):
        raise SistaError(f"{out} is not a bundle, so `force` will not replace it. Choose another `{option}`.")
    names = {path.name for path in out.iterdir() if not atomic_io.TEMPORARY_PATTERN.fullmatch(path.name)}
    if user_files := names - file_names.REPLACEABLE_FILES:
        raise SistaError(f"{out} contains {min(user_files)}, which `force` would delete. Move it first.")


def write_bundle(out: Path, manifest: Manifest, contents: BundleContents, *, force: bool) -> None:
    """Write `contents` and `manifest`, with their checksums, to the directory `out` atomically."""
    check_output = partial(check_destination, out, force=force)
    check_output()  # `out` may have changed since the command's first check
    with atomic_io.stage_directory(out, before_replacing=check_output if force else None) as directory:
        checksums = {name: _write_file(directory / name, content) for name, content in contents.items()}
        files = {name: checksum for name, checksum in checksums.items() if name not in file_names.AUXILIARY_FILES}
        atomic_io.write_durably(directory / MANIFEST, replace(manifest, files=files).to_bytes())


def _write_file(file: Path, content: bytes | StoredFile) -> Checksum:
    if isinstance(content, bytes):
        atomic_io.write_durably(file, content)
        return Checksum.from_buffer(content)
    with atomic_io.replace_atomically(file) as temporary:
        shutil.copyfile(content.bundle.directory / content.name, temporary)
    if (checksum := Checksum.from_file(file)) != content.bundle.get_checksum(content.name):
        raise content.bundle.create_damage_error(content.name, "changed while it was in use")
    return checksum
