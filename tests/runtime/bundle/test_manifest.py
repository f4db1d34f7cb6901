import json
import math
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from sista_edge.options import PruneMode
from sista_edge.runtime.bundle.manifest import MANIFEST, Checksum, Manifest, read_manifest
from sista_edge.runtime.bundle.specs import ClassifierSpec, EncoderSpec, GanSpec, Preprocessing, Pruning

CLASSIFIER_SPEC = ClassifierSpec(
    "resnet18",
    ("cat", "dog\udce9"),  # os.fsdecode gives a lone surrogate for a directory name that is not UTF-8
    Preprocessing(32, mean=(0, 0.5, 1.0), std=(1, 1, 1), crop=1, camera_range=(0, 4095)),
    class_counts=(3, 4),
    adapter_widths=(8, 16),
)
GAN_SPEC = GanSpec([8, 8, 8, 8], latent_size=64, mapping_layers=2, clamp=256)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("percentile", [50, 50.0])
def test_round_trip_preserves_bytes_and_repr(encoding, percentile):
    expected = Manifest(
        classifier=CLASSIFIER_SPEC,
        gan=GAN_SPEC,
        pruning=Pruning(PruneMode.ZERO, percentile, 3),
        provenance=({"loss": math.nan, "limit": math.inf, "seed": 2**70},),
        encoder=EncoderSpec("e4e", 8),
        files={"classifier.onnx": Checksum.from_buffer(b"graph")},
    )
    Path(MANIFEST).write_text(expected.to_bytes().decode(), encoding)
    actual, _ = read_manifest(Path())
    assert repr(actual) == repr(expected)
    assert actual.to_bytes() == expected.to_bytes()


def test_classifier_spec_from_json_preserves_repr():
    fields = json.loads(json.dumps(asdict(CLASSIFIER_SPEC)))
    assert repr(ClassifierSpec.from_json(fields)) == repr(CLASSIFIER_SPEC)


def test_pruning_accepts_mode_as_string():
    pruning = Pruning("zero", 50, 3)
    assert pruning.mode is PruneMode.ZERO
    assert repr(pruning) == "Pruning(mode='zero', percentile=50, first_layer=3)"


def test_preprocessing_accepts_numpy_float64():
    actual = Preprocessing(32, mean=tuple(np.zeros(3)), crop=np.float64(0.5))
    assert actual == Preprocessing(32, mean=(0, 0, 0), crop=0.5)


@pytest.mark.parametrize(
    ("spec", "changes", "message"),
    [
        (Preprocessing(32), {"size": 4}, "invalid size 4: expected int >= 8"),
        (Preprocessing(32), {"size": "32"}, "invalid size '32': expected int, got str"),
        (Preprocessing(32), {"mean": (0.5, 0.5)}, "invalid mean .* length >= 3"),
        (Preprocessing(32), {"mean": (0, 0, math.nan)}, "finite mean"),
        (Preprocessing(32), {"std": (1, 1, 0)}, "positive std"),
        (Preprocessing(32), {"crop": 1.5}, "crop must be 0.1 to 1, not 1.5"),
        (Preprocessing(32), {"interpolation": "area"}, "expected one of bilinear, bicubic"),
        (Preprocessing(32), {"camera_range": (9, 9)}, "camera_range must be increasing"),
        (CLASSIFIER_SPEC, {"classes": ("cat", "cat")}, "two or more distinct"),
        (CLASSIFIER_SPEC, {"class_counts": (1,)}, "expected 2 class_counts, got 1"),
        (CLASSIFIER_SPEC, {"library": "keras"}, "expected one of timm, torchvision"),
        (GAN_SPEC, {"widths": (8, 8)}, "size must be 32 to 1024"),
        (GAN_SPEC, {"widths": (8, 8, 8, 4096)}, "invalid widths .* <= 2048"),
        (Pruning(PruneMode.ZERO, 50, 3), {"mode": "half"}, "expected one of none, zero, rewind"),
        (Pruning(PruneMode.ZERO, 50, 3), {"percentile": math.nan}, "invalid percentile nan"),
    ],
)
def test_constructor_error_names_the_invalid_field(spec, changes, message):
    with pytest.raises(ValueError, match=message):
        replace(spec, **changes)
