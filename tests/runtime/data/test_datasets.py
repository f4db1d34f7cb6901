import pytest

from sista_edge.errors import SistaError
from sista_edge.runtime.data.datasets import read_examples
from sista_edge.runtime.data.directories import find_images


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_directory_search_is_sorted_and_skips_system_entries(tmp_path):
    create_empty_files(
        tmp_path, "b/2.JPG", "b/deep/1.png", "a/1.png", "a/._1.png", "a/Thumbs.db", "__MACOSX/a/1.png", ".git/1.png"
    )
    create_empty_files(tmp_path, "model/classifier.safetensors", "model/samples.png")
    (tmp_path / "b/loop").symlink_to(tmp_path / "b")
    assert [(path.relative_to(tmp_path).as_posix(), label) for path, label in read_examples(tmp_path)] == [
        ("a/1.png", "a"),
        ("b/2.JPG", "b"),
        ("b/deep/1.png", "b"),
    ]


def test_explicit_hidden_file_is_included(tmp_path):
    assert list(find_images([tmp_path / ".frame"])) == [tmp_path / ".frame"]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nx/a.png,café\n",
        "\ufeffPath;LABEL\r\nx\\a.png;café\r\n;\r\n\r\n",
        'Night set\n\nlabel\tnote\tpath\ncafé \t"one\ntwo"\tx/a.png',
        '"path", "label"\n"x/a.png", "café"\n',
        "path,label\rx/a.png,cafe\u0301\u200b\r",
        "path,label\nx/a.png,café\n\ufeffpath,label\n",
        'Labels for a.png\npath,label,size\nx/a.png,café,5" screen\n',
    ],
)
def test_csv_dialects_are_parsed(tmp_path, text):
    (tmp_path / "set.csv").write_bytes(text.encode())
    assert list(read_examples(tmp_path / "set.csv")) == [(tmp_path / "x/a.png", "café")]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"file,class\na.png,1\n", "no header"),
        (b"path,label\na.png,1\nb.png,\n", "line 3"),
        (b"path,label\na,b.png,1\n", "line 2"),
        (b'path,label,note\na.png,1,"blurred\nb.png,2,\nc.png,3,\n', "line 2: a quoted cell"),
        (b'path,label,note\na.png,1,\nb.png,1,"x\nc.png,2,y"\nd.png,3,\n', "line 3: a quoted cell"),
        (b'path,label\n"a.png,1\nb.png",2\n', "line 2: a quoted cell"),
        (b'path,label,note\na.png,1,"x\nb 2', "line 2: a quoted cell"),
        (b'label,path\n1,"a\n2,b\n', "line 2: a quoted cell"),
        pytest.param(b'path,label\n"' + b"a.png,1\n" * 20_000, "line 2: a quoted cell", id="long"),
        (b"a.png,1\nb.png,2\npath,label\nz.png,3\n", "line 1: an image is listed above the header"),
        (b"path,label,note\na.png,1,x" + bytes(64) + b"y\n", "line 2: it holds NUL"),
        (b"path,label,,\na.png,1,b.png,2\n", "line 2: expected one path"),
        (b"path,label\n", "no labeled images"),
        ("path,label\na.png,1\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_malformed_csv_error_names_the_cause(tmp_path, content, expected_message):
    (tmp_path / "set.csv").write_bytes(content)
    with pytest.raises(SistaError, match=expected_message):
        list(read_examples(tmp_path / "set.csv"))


def test_split_directories_are_rejected_as_classes(tmp_path):
    create_empty_files(tmp_path, "train/a/1.png", "bus/1.png")
    assert {label for _, label in read_examples(tmp_path)} == {"train", "bus"}
    create_empty_files(tmp_path, "Test/a/1.png")
    with pytest.raises(SistaError, match="splits"):
        list(read_examples(tmp_path))
