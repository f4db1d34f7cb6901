import pickle
from pathlib import Path

import pytest

from sista_edge.errors import SistaError
from sista_edge.runtime.importers.class_names import read_classes


def read_text(text):
    Path("classes.txt").write_text(text)
    return read_classes("classes.txt")


@pytest.mark.parametrize(
    "text",
    [
        "0 cat\n1 big dog\n2 bird",
        "3  bird\n1  cat\n2  big dog",
        "id name\n1 big dog\n0 cat\n2 bird",
        "big dog 1\ncat 0\nbird 2",
        "1. cat\n2. big dog\n3. bird",
        "2) big dog\n1) cat\n3) bird",
        "0 - cat\n1 - big dog\n2 - bird",
        "names:\n  1: 'big dog'\n  0: cat\n  2: bird",
        "big dog=1\ncat=0\nbird=2",
        "- cat\n- big dog\n- bird",
        "'cat',\n'big dog',\n'bird',",
        '"1","big dog"\n"0","cat"\n"2","bird"',
        "1\tbig dog\n0\tcat\n2\tbird",
        "1.0,big dog\n0.0,cat\n2.0,bird",
        "id,name,color\n0,cat,red\n1,big dog,blue\n2,bird,",
        "Color;Class name;Label\nblue;big dog;1\nred;cat;0\ngreen;bird;2",
        "Nr;Klasse\n2;big dog\n1;cat\n3;bird",
        "name,color\ncat,red\nbig dog,blue\nbird,green",
        ",name,class_id\n0,bird,2\n1,cat,0\n2,big dog,1",
        "class,count\ncat,30\nbig dog,20\nbird,45",
        "0,cat,120\n1,big dog,30\n2,bird,45",
        "Pets,,\n\nid,name,\n0,cat,\n1,big dog,\n2,bird,\n,,",
    ],
)
def test_class_file_gives_names_in_index_order(text):
    assert read_text(text) == ("cat", "big dog", "bird")


@pytest.mark.parametrize(
    "names",
    [
        ("tench, Tinca tinca", "goldfish, Carassius auratus"),
        ("1 star", "2 stars", "3 stars"),
        ("grade 2", "grade 1", "grade 0"),
        ("stop", "30 mph", "20 mph"),
        ("Boeing 737", "Airbus 320"),
        ("50 cent", "1 euro", "2 euro"),
        ("2", "0", "1"),
    ],
)
def test_numbers_and_commas_in_names_are_kept(names):
    assert read_text("\n".join(names)) == names
    assert read_text("\n".join(f'{index},"{name}"' for index, name in enumerate(["other", *names])))[1:] == names


@pytest.mark.parametrize("separator", [": ", ",", " ", "\t"])
def test_numbered_name_can_contain_commas(separator):
    assert read_text(f"1{separator}goldfish, carp\n0{separator}tench, Tinca") == ("tench, Tinca", "goldfish, carp")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,cat,red\n1,dog,blue", "several columns"),
        ("cat,red\ndog,blue", "several columns"),
        ("0,1\n1,0", "several columns"),
        ("0 cat\n2 dog\n3 bird", "consecutive indices"),
        ("0,cat\n1,dog\n1,bird", "consecutive indices"),
        ("0 cat\n1 dog\nbird", "'bird' has no index"),
        ("id,name\n1,cat\n0,dog\n,bird", "'id' has a value that is not an integer"),
        ("name,severity\nscratch,2\ncrack,3\ndent,1", "'severity' could contain the indices"),
        ("cat,120\ndog,121\nbird,119", "could contain the indices"),
        ("0 cat 120\n1 dog 88", "third column"),
        ("nc: 2\nnames: ['cat', 'dog']", "contains a list"),
        ('```json\n["cat", "dog"]\n```', "contains a list"),
        ("id,name\n0,\n1,\n", "none of them empty"),
        ("0,cat,1\n1,dog,0", "different orders"),
        ('{"1": "cat", "2": "dog"}', "each index from 0 to 1"),
    ],
)
def test_ambiguous_class_file_is_rejected(text, message):
    with pytest.raises(SistaError, match=message):
        read_text(text)


def test_comment_lines_are_not_classes():
    assert read_text("# classes\ncat\n#2 pencil") == ("cat", "#2 pencil")


def test_class_map_is_ordered_by_index():
    class_to_index = {"dog": 1, "St. Bernard": 0}
    Path("map.pkl").write_bytes(pickle.dumps(class_to_index))
    assert read_classes("map.pkl") == read_classes(class_to_index) == ("St. Bernard", "dog")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffdog\r\n big cat \r\n\r\n"),
        ("a.txt", "dog, big cat\n"),
        ("a.txt", "['dog', 'big cat']"),
        ("a.csv", "id;name\n2;big cat\n1;dog\n;\n"),
        ("a.csv", '"big cat",1\ndog,0'),
        ("a.json", '["dog", "big cat"]'),
        ("a.json", '{"big cat": 1, "dog": 0}'),
        ("a.json", '{"1": "big cat", "0": "dog"}'),
    ],
)
def test_class_file_formats_give_the_same_names(name, text):
    Path(name).write_bytes(text.encode())
    assert read_classes(name) == read_classes("dog, big cat") == ("dog", "big cat")


def test_classes_come_from_directory_or_count(labeled):
    assert read_classes(labeled) == read_classes("10") == tuple("0123456789")


@pytest.mark.parametrize(("given", "message"), [("a,b,a", "twice"), ("a,,b", "empty"), ("x.txt", "not exist")])
def test_invalid_classes_are_rejected(given, message):
    with pytest.raises(SistaError, match=message):
        read_classes(given)
