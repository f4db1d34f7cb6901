import pytest
import torch

from sista_edge.progress import SILENT
from sista_edge.runtime.adapt.content.dead_leaves import generate_dead_leaves
from sista_edge.runtime.adapt.learners.restoration import train_adapter
from sista_edge.runtime.adapt.twin_set import TwinSet
from sista_edge.runtime.data.image_ops import blur_with_constant_sigma
from sista_edge.runtime.data.tensors import to_pixels, to_signed
from sista_edge.runtime.models.input_adapter import InputAdapter
from sista_edge.runtime.system.torch_config import CPU

SHIFTS = {
    "noise": lambda images: images + 0.4 * torch.randn_like(images),
    "blur": lambda images: blur_with_constant_sigma(images, 1.2),
    "swapped channels": lambda images: images.flip(1),
}


@pytest.mark.parametrize("size", [8, 45, 64])
def test_new_adapter_is_the_identity(size):
    images = 2 * torch.rand(2, 3, size, size) - 1
    torch.testing.assert_close(InputAdapter((8, 8, 8))(images), images, atol=1e-4, rtol=0)  # two float32 transforms


@pytest.mark.parametrize("shift", SHIFTS)
def test_adapter_undoes_a_shift_on_larger_images_than_it_trained_on(shift):
    originals = generate_dead_leaves(64, 32, CPU)
    adapter = InputAdapter((16, 16))
    train_adapter(adapter, TwinSet(to_pixels(originals), to_pixels(SHIFTS[shift](originals))), 40, SILENT)
    clean = generate_dead_leaves(8, 56, CPU)
    shifted = to_signed(to_pixels(SHIFTS[shift](clean)))
    with torch.no_grad():
        assert (adapter(shifted) - clean).square().mean() < 0.5 * (shifted - clean).square().mean()
