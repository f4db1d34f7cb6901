"""The rules by which one `BundleComponents` replaces the networks of another."""

from types import SimpleNamespace

import pytest
import torch

from sista_edge.runtime.bundle.manifest import DISCRIMINATOR, ENCODER, GENERATOR
from sista_edge.runtime.bundle.specs import EncoderSpec
from sista_edge.runtime.importers.components import ENCODER_MISMATCH_NOTE, BundleComponents

E4E = EncoderSpec(kind="e4e", style_count=8)


def create_components(constant, file_names, encoder=None):
    generator = SimpleNamespace(constant=constant)
    return BundleComponents(generator=generator, encoder=encoder, contents=dict.fromkeys(file_names, b""))


def test_new_generator_removes_discriminator_and_trained_encoder():
    original = create_components(torch.zeros(4), [GENERATOR, DISCRIMINATOR, ENCODER])
    merged = original | create_components(torch.ones(4), [GENERATOR])
    assert list(merged.contents) == [GENERATOR]
    assert merged.notes == ()


@pytest.mark.parametrize(
    ("constant", "file_names", "expected_notes"),
    [
        (torch.zeros(4), [GENERATOR], ()),
        (torch.ones(4), [GENERATOR], (ENCODER_MISMATCH_NOTE,)),
        (torch.zeros(8), [GENERATOR], (ENCODER_MISMATCH_NOTE,)),
        (torch.ones(4), [GENERATOR, ENCODER], ()),
    ],
    ids=["same generator", "different values", "different shape", "encoder also replaced"],
)
def test_imported_encoder_gets_note_if_only_its_generator_changes(constant, file_names, expected_notes):
    original = create_components(torch.zeros(4), [GENERATOR, ENCODER], encoder=E4E)
    merged = original | create_components(constant, file_names)
    assert ENCODER in merged.contents
    assert merged.notes == expected_notes
