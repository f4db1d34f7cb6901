from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sista_edge import api
from sista_edge.errors import SistaError, UsageError
from sista_edge.runtime.data.domain_shifts import SHIFTS
from tests.helpers import read_directory


def write_noise_image(name, size=(50, 40)):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(name)


@pytest.mark.parametrize("domain", SHIFTS)
@pytest.mark.parametrize("size", [(50, 40), (1, 1), (300, 1)])
def test_shift_preserves_size_and_changes_pixels(domain, size):
    write_noise_image("a.png", size)
    api.shift("a.png", domain=domain.lower(), out="out")
    before = Image.open("a.png")
    after = Image.open("out/a.png")
    assert after.size == size
    assert size == (1, 1) or after.tobytes() != before.tobytes()


def test_subdirectories_and_files_with_equal_stems_are_preserved():
    for name in ("in/cat/a.jpg", "in/cat/a.png", "in/dog/a.png"):
        write_noise_image(name)
    assert api.shift("in", domain="haze", out="out").images == 3
    assert [len(read_directory(Path("out", name))) for name in ("cat", "dog")] == [2, 1]


def test_seed_determines_noise():
    write_noise_image("a.png")
    runs = [read_directory(api.shift("a.png", domain="noise", out=f"{n}", seed=n // 2).out) for n in range(3)]
    assert runs[0] == runs[1] != runs[2]


def test_noise_is_independent_of_other_images():
    write_noise_image("single/b.png")
    for name in ("pair/a.png", "pair/b.png"):
        write_noise_image(name)
    single = api.shift("single", domain="noise", out="single-out").out
    pair = api.shift("pair", domain="noise", out="pair-out").out
    assert (single / "b.png").read_bytes() == (pair / "b.png").read_bytes() != (pair / "a.png").read_bytes()


def test_invalid_input_writes_nothing():
    write_noise_image("in/a.png")
    Path("in/b.png").write_text("hello")
    with pytest.raises(SistaError, match=r"b\.png is not an image"):
        api.shift("in", domain="A", out="out")
    with pytest.raises(UsageError, match="low-light"):
        api.shift("in", domain="night", out="out")
    assert [path.name for path in Path().iterdir()] == ["in"]
