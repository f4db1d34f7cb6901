import pytest
import torch

from sista_edge.runtime.adapt import empty_frames
from sista_edge.runtime.adapt.content.dead_leaves import generate_dead_leaves
from sista_edge.runtime.adapt.empty_frames import find_informative_frames
from sista_edge.runtime.data.tensors import to_pixels
from sista_edge.runtime.system.torch_config import CPU


@pytest.mark.parametrize("contrast", [1.0, 0.05])
def test_distinct_frames_are_all_kept(contrast):
    frames = to_pixels(contrast * generate_dead_leaves(40, 48, CPU))
    assert find_informative_frames(frames).tolist() == list(range(40))


def test_blank_frames_and_repeats_of_a_background_are_left_out(monkeypatch):
    monkeypatch.setattr(empty_frames, "SAMPLE_COUNT", 32)
    scenes = 0.7 * generate_dead_leaves(21, 48, CPU)
    frames = scenes[20].repeat(100, 1, 1, 1)
    frames[::5, :, 20:30, 20:30] = scenes[:20, :, :10, :10].sign()  # small objects before that background
    frames[1::5] = torch.linspace(0, 0.3, 48)[:, None]
    lighting = 0.1 * torch.rand(100, 1, 1, 1)
    indices = find_informative_frames(to_pixels(frames + lighting + 0.02 * torch.randn_like(frames))).tolist()
    assert set(range(0, 100, 5)) <= set(indices)
    assert len(indices) == 21
