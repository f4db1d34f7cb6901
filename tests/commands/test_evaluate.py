from pathlib import Path
from xml.etree import ElementTree

from PIL import Image

from sista_edge import api
from sista_edge.runtime.data.domain_shifts import apply_false_color
from sista_edge.runtime.report.charts import MAX_CLASS_COUNT, render_confusion_plot
from tests.helpers import write_digits


def list_svg_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall("{*}text")]


def test_comparison_equals_separate_evaluations(tmp_path, adapted):
    data = write_digits(tmp_path / "data", shift=apply_false_color)
    comparison = api.eval(data, model=adapted, compare="digits", plot="plot.png")
    for result, model in ((comparison, adapted), (comparison.compared, "digits")):
        assert result.confusion == api.eval(data, model=model).confusion
    assert comparison.confusion != comparison.compared.confusion
    assert comparison.only_right - comparison.compared.only_right == round(
        30 * (comparison.accuracy - comparison.compared.accuracy)
    )
    assert Image.open("plot.png").width > 1.5 * Image.open("plot.png").height


def test_plot_shows_confusion_counts(tmp_path):
    data = write_digits(tmp_path / "data", [3, 7], count=5)
    (data / "3/0.png").rename(data / "7/mislabeled.png")
    assert api.eval(data, model="digits", plot="a.svg").confusion == {"3": {"3": 4}, "7": {"7": 5, "3": 1}}
    assert list_svg_texts(Path("a.svg").read_bytes())[3:] == [*"334", *"7715"]


def test_plot_limits_class_count_and_escapes_names():
    names = ["<script>&\0", *map(str, range(500))]
    matrix = {name: {name: 2} for name in names} | {"499": {names[0]: 9}}
    texts = list_svg_texts(render_confusion_plot([("title", matrix)], names, ".svg"))
    assert {"<script>&?", "499", "9"} <= set(texts) and len(texts) < 4 * MAX_CLASS_COUNT
