"""Resolving a `model` that names a published classifier or a checkpoint to a cached bundle."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from sista_edge import __version__
from sista_edge.errors import BundleError, SistaError, format_command
from sista_edge.options import PathLike
from sista_edge.progress import Progress, Stage
from sista_edge.runtime.bundle.manifest import CLASSIFIER, CLASSIFIER_GRAPH, MANIFEST
from sista_edge.runtime.bundle.storage import BUILT_IN, Bundle, write_bundle
from sista_edge.runtime.system.atomic_io import lock_path
from sista_edge.runtime.system.cache import compute_cache_key, get_cache_directory
from sista_edge.runtime.system.hashing import compute_sha256


def resolve_model(model: PathLike, progress: Progress, *, needs_graph: bool = False) -> PathLike:
    """Return `model` itself, or the cached bundle imported from a published model or a checkpoint.

    The cache entry is keyed by the weights, so a model that has changed is imported again.
    With `needs_graph`, the ONNX graph is added to the entry if ONNX Runtime is installed.
    Raise `BundleError` if `model` cannot be imported with no options, or its preprocessing is not certain.
    """
    is_checkpoint = Path(model).is_file() and Path(model).suffix.lower() != ".onnx"
    if is_checkpoint or _is_published_model(model):
        return _import_to_cache(model, progress, needs_graph and find_spec("onnxruntime") is not None)
    return model


def _is_published_model(model: PathLike) -> bool:
    """Whether `model` is a timm name, hub id or model directory. Import torch only if the file system cannot tell."""
    path = Path(model)
    if model == BUILT_IN or (path / MANIFEST).exists():
        return False
    # A mistyped path under an existing directory must not be sent to the hub.
    is_local = path.exists() or (len(path.parts) > 1 and Path(path.parts[0]).exists())
    if not path.is_dir() and (is_local or not isinstance(model, str) or model.startswith(".")):
        return False
    from sista_edge.runtime.importers.hub import is_published

    return is_published(str(model))


def _is_valid_bundle(directory: Path) -> bool:
    try:
        bundle = Bundle.open(directory)
        bundle.get_stored_files(*bundle.manifest.files)
    except BundleError:
        return False
    return True


def _import_to_cache(model: PathLike, progress: Progress, needs_graph: bool) -> Path:
    # These modules import torch, which prediction on a bundle does not load.
    from sista_edge.export.classifier_export import export_verified_graph
    from sista_edge.export.verification.images import VerificationImages
    from sista_edge.runtime.importers.components import import_classifier
    from sista_edge.runtime.system.torch_config import CPU, use_seed

    progress.report_units(Stage.IMPORT_CLASSIFIER, 0, 1)
    with use_seed(0, CPU):
        try:
            components = import_classifier(model)
            if components.notes:  # the preprocessing may be a default, and only `import` can override it
                raise SistaError(f"The preprocessing of {model} is not certain.")
        except SistaError as error:
            if not Path(model).is_file():
                raise BundleError(f"There is no bundle at {model}. {error}") from error
            command = format_command("import", classifier=model, out="source")
            raise BundleError(f"{error} Import it first: {command}") from error
        classifier = components.classifier
        weights = components.contents[CLASSIFIER]
        assert classifier is not None and isinstance(weights, bytes)
        cache_directory = get_cache_directory() / "models"
        cache_directory.mkdir(parents=True, exist_ok=True)
        directory = cache_directory / compute_cache_key(__version__, compute_sha256(weights), classifier.spec)
        progress.report_units(Stage.IMPORT_CLASSIFIER, 1, 1)
        with lock_path(cache_directory, blocking=True):
            if not _is_valid_bundle(directory):
                shutil.rmtree(directory, ignore_errors=True)
                manifest = components.create_manifest({"command": "import", "version": __version__})
                write_bundle(directory, manifest, components.contents, force=False)
            bundle = Bundle.open(directory)
            if needs_graph and not bundle.has_file(CLASSIFIER_GRAPH):
                images = VerificationImages.from_sampler(None, classifier)
                bundle.add_files({CLASSIFIER_GRAPH: export_verified_graph(classifier, images, progress)})
    return directory
