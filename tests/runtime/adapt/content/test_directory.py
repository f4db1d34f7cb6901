from collections import Counter
from pathlib import Path

from sista_edge.runtime.adapt.content.directory import sample_image_paths
from sista_edge.runtime.data import directories


def create_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def test_small_tree_yields_every_image_once():
    images = ["data/a.png", "data/x/b.JPG", "data/x/y/c.png", "data/x/y/d.png"]
    create_files(*images, "data/notes.txt", "data/.hidden.png", "data/old/manifest.json", "data/old/preview.png")
    Path("data/x/loop").symlink_to("..")
    assert sorted(map(str, sample_image_paths(Path("data"), 100))) == sorted(images)


def test_subdirectories_contribute_equally():
    create_files(*(f"data/large/{index}.png" for index in range(200)))
    create_files(*(f"data/small/{index}.png" for index in range(20)))
    paths = sample_image_paths(Path("data"), 30)
    assert Counter(path.parent.name for path in paths) == {"large": 15, "small": 15}
    assert paths == sample_image_paths(Path("data"), 30)


def test_sample_of_flat_directory_covers_the_name_range():
    create_files(*(f"data/{name}.{index}.png" for name in ("cat", "dog") for index in range(100)))
    counts = Counter(path.name[:3] for path in sample_image_paths(Path("data"), 50))
    assert min(counts["cat"], counts["dog"]) >= 15


def test_only_sampled_subdirectories_are_listed(monkeypatch):
    create_files(*(f"data/{index}/frame.png" for index in range(300)))
    listed = []
    list_entries = directories.list_visible_entries
    monkeypatch.setattr(directories, "list_visible_entries", lambda path: listed.append(path) or list_entries(path))
    assert len(sample_image_paths(Path("data"), 10)) == 10
    assert len(listed) == 11
