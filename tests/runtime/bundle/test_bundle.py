import sys
import zipfile
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from PIL import Image

from sista_edge import api
from sista_edge.errors import BundleError, SistaError
from sista_edge.runtime.bundle import storage
from sista_edge.runtime.bundle.manifest import ENCODER, GENERATOR, GRAPHS, MANIFEST, WEIGHTS
from sista_edge.runtime.bundle.specs import Preprocessing
from sista_edge.runtime.bundle.storage import BUILT_IN_DIRECTORY, Bundle, check_destination, write_bundle
from sista_edge.runtime.data.decoding import read_image
from sista_edge.runtime.system import atomic_io
from tests.helpers import QUICK, ROOT, edit_manifest, read_directory, replace_file


def test_built_in_bundle_is_under_8_mb_and_verifies():
    assert sum(map(len, read_directory(BUILT_IN_DIRECTORY).values())) <= 8_000_000
    assert api.verify(model="digits").passed


def test_built_in_generator_samples_every_digit():
    api.sample(model="digits", out="samples", count=500)
    rows = api.predict("samples", model="digits").predictions
    confident_labels = [row.label for row in rows if row.confidence > 0.7]
    assert min(map(confident_labels.count, "0123456789")) >= 15


def flip_last_bit(file):
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)


def update_manifest(*keys, **values):
    """Return a function that sets `values` in the object at `keys` of a bundle's manifest."""
    return lambda path: edit_manifest(path, lambda manifest: reduce(getitem, keys, manifest).update(values))


@pytest.mark.parametrize(
    ("corrupt_bundle", "message"),
    [
        (lambda path: (path / MANIFEST).unlink(), "not a bundle"),
        (lambda path: (path / MANIFEST).write_text('{"format'), "manifest.json is not valid"),
        (lambda path: (path / MANIFEST).write_text("[]"), "manifest.json is not valid"),
        (lambda path: (path / MANIFEST).write_bytes(bytes(33_000_000)), "over 32 MB"),
        (lambda path: (path / ENCODER).unlink(), "encoder.safetensors is missing"),
        (lambda path: (path / GENERATOR).write_bytes(b"0"), "wrong size"),
        (lambda path: flip_last_bit(path / GENERATOR), "fails its checksum"),
        (lambda path: replace_file(path, GENERATOR, b"junk"), "does not fit"),
        (lambda path: edit_manifest(path, lambda manifest: manifest.pop("gan")), "required field gan"),
        (lambda path: edit_manifest(path, lambda manifest: manifest.pop("files")), "required field files"),
        (update_manifest(format_version=99, gan="a future schema"), "Upgrade"),
        (update_manifest("gan", latent_size=10**9), r"<= 2048 - at \$\.gan\.latent_size"),
        (update_manifest("gan", latent_size=32), "does not fit"),
        (update_manifest("gan", clam=256), "unknown key 'clam'"),
        (update_manifest("classifier", architecture="hf-hub:a/b"), "bare timm"),
        (update_manifest("classifier", "preprocessing", size=4096), "does not fit"),
        (update_manifest("classifier", "preprocessing", keep_aspekt=True), "unknown key 'keep_aspekt'"),
        (update_manifest("files", **{"../x": {"bytes": 0, "sha256": ""}}), "unknown file"),
    ],
)
def test_error_names_the_corruption(bundle, shot, corrupt_bundle, message):
    corrupt_bundle(bundle)
    with pytest.raises(BundleError, match=message) as error:
        api.adapt(shot, model=bundle, **QUICK)
    assert not error.value.parameters
    assert not Path("adapted").exists()


def test_force_replaces_only_a_bundle_without_user_files(bundle, tmp_path):
    check_destination(bundle, force=True)
    with pytest.raises(SistaError, match="source bundle"):
        check_destination(bundle, force=True, source=Bundle.open(bundle))
    with pytest.raises(SistaError, match="not a bundle"):
        check_destination(tmp_path, force=True)
    (bundle / "notes.txt").touch()
    with pytest.raises(SistaError, match=r"notes\.txt"):
        check_destination(bundle, force=True)


def interrupt_call(monkeypatch, owner, name, call_index):
    original = getattr(owner, name)
    call_indices = iter(range(100))

    def call_or_interrupt(*arguments):
        if next(call_indices) == call_index:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, call_or_interrupt)


@pytest.mark.parametrize("call", [(storage, "_write_file", 2), (Path, "rename", 0), (Path, "rename", 1)])
def test_interrupted_replacement_keeps_the_old_bundle(bundle, monkeypatch, call):
    before = read_directory(bundle)
    digits = Bundle.open("digits")
    monkeypatch.setattr(atomic_io, "RENAME_EXCHANGE", -1)  # as on a file system without RENAME_EXCHANGE
    interrupt_call(monkeypatch, *call)
    with pytest.raises(KeyboardInterrupt):
        write_bundle(bundle, digits.manifest, digits.get_stored_files(*WEIGHTS), force=True)
    assert read_directory(bundle) == before
    assert list(bundle.parent.iterdir()) == [bundle]


@pytest.mark.parametrize("rename_index", range(3))
def test_interrupted_addition_leaves_a_valid_bundle(bundle, monkeypatch, rename_index):
    before = read_directory(bundle)
    interrupt_call(monkeypatch, atomic_io, "commit_file", rename_index)
    with pytest.raises(KeyboardInterrupt):
        Bundle.open(bundle).add_files({"classifier.onnx": b"new"})
    reopened = Bundle.open(bundle)
    assert all(reopened.read_file(name) == before[name] for name in reopened.manifest.files)
    assert all(map(reopened.has_file, WEIGHTS))


def test_concurrent_additions_merge_unless_the_bundle_was_replaced(bundle):
    first = Bundle.open(bundle)
    second = Bundle.open(bundle)
    digits = Bundle.open("digits")
    first.add_files({"classifier.fp16.onnx": b"half"})
    second.add_files({"classifier.int8.onnx": b"quarter"})
    assert Bundle.open(bundle).precisions == ["fp32", "fp16", "int8"]
    write_bundle(bundle, digits.manifest, digits.get_stored_files(*WEIGHTS), force=True)
    before = read_directory(bundle)
    with pytest.raises(BundleError, match="Another run replaced"):
        first.add_files({"classifier.onnx": b"of the earlier weights"})
    assert read_directory(bundle) == before


def test_exported_graphs_contain_no_path_and_no_shot(exported, shot):
    row = read_image(shot, Preprocessing(32))[16]
    private_values = [bytes(path) for path in (ROOT, Path(sys.prefix), exported.parent, shot.parent)]
    private_values += [
        values.tobytes() for values in (row, row[:, 0], row[:, 0].astype("f4"), row[:, 0].astype("f4") / 127.5 - 1)
    ]
    for name in (*GRAPHS, MANIFEST):
        content = (exported / name).read_bytes()
        assert not [value for value in private_values if value in content]


def test_inspect_returns_the_lineage(adapted):
    result = api.inspect(model=adapted)
    assert [record["command"] for record in result.lineage] == ["train", "adapt"]
    assert (result.adapted, result.precisions, result.pruning.mode) == (True, ("fp32",), "rewind")
    assert not api.inspect(model="digits").adapted


def extract_old_bundle(*format_versions):
    """Extract the archives of `format_versions` over each other into "old", and write "shot.png"."""
    for format_version in format_versions:
        with zipfile.ZipFile(Path(__file__).with_name(f"format-{format_version}.zip")) as archive:
            archive.extractall("old")
    Image.linear_gradient("L").save("shot.png")


def test_format_1_opens_and_accepts_new_graphs():
    """A tiny adapted and exported bundle, as the release with that format wrote it."""
    extract_old_bundle(1)
    assert len(Bundle.open("old").manifest.files) == 8 and api.verify(model="old").passed
    api.export(model="old", precision="fp16")
    (row,) = api.predict("shot.png", model="old", device="cpu").predictions
    assert (row.label, row.confidence) == ("dog", pytest.approx(0.549812, abs=1e-4))
    assert api.adapt("shot.png", model="old", **QUICK).verified


def test_format_2_opens_and_verifies():
    """The second archive contains what that release's INT8 export changed in the first."""
    extract_old_bundle(1, 2)
    assert Bundle.open("old").precisions == ["fp32", "int8"] and api.verify(model="old").passed
    (row,) = api.predict("shot.png", model="old", precision="int8", device="cpu").predictions
    assert (row.label, row.confidence) == ("dog", pytest.approx(0.55, abs=0.02))


def test_format_3_opens_and_verifies():
    """The second archive contains what that release's DAPL changed in the first."""
    extract_old_bundle(1, 3)
    assert Bundle.open("old").classifier.mixture_size == 32 and api.verify(model="old").passed
    (row,) = api.predict("shot.png", model="old", device="cpu").predictions
    assert (row.label, row.confidence) == ("cat", pytest.approx(0.999855, abs=1e-5))


def test_format_4_opens_and_verifies():
    """The second archive is that release's output for the first's classifier alone, adapted with bn."""
    extract_old_bundle(1, 4)
    bundle = Bundle.open("old")
    assert (bundle.format_version, bundle.manifest.gan) == (4, None)
    assert bundle.classifier.preprocessing.camera_range == (0, 4095) and api.verify(model="old").passed
    (row,) = api.predict("shot.png", model="old", device="cpu").predictions
    assert (row.label, row.confidence) == ("dog", pytest.approx(0.543087, abs=1e-5))
