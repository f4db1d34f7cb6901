from collections import Counter
from pathlib import Path

from sista_edge.runtime.data.datasets import read_examples
from sista_edge.runtime.data.pen_digits import write_false_color_digits


def test_false_color_dataset_is_balanced_and_excludes_the_shot():
    write_false_color_digits(Path("shot.png"), Path("dataset"), images_per_class=2, seed=0)
    examples = list(read_examples(Path("dataset")))
    assert Counter(label for _, label in examples) == dict.fromkeys("0123456789", 2)
    assert Path("shot.png").read_bytes() not in {path.read_bytes() for path, _ in examples}
