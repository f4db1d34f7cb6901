"""Line charts, bar charts and confusion matrices as SVG or PNG. Text is escaped, never interpreted as markup."""

import io
import math
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from sista_edge.errors import UsageError
from sista_edge.runtime.system.atomic_io import check_file_replaceable

type ConfusionMatrix = Mapping[str, Mapping[str, int]]  # counts by true class, then by predicted class

FONT_SIZE = 12
CHARACTER_WIDTH = 7  # approximate
PILLOW_ANCHORS = {"start": "lm", "middle": "mm", "end": "rm"}  # by SVG text-anchor
PNG_SCALE = 2
TEXT_COLOR = "#222222"
AXIS_COLOR = "#cccccc"
SERIES_COLORS = ("#9aa5b1", "#1f6fc5")
MAX_POINT_COUNT = 100
BAR_HEIGHT = 11
MAX_BAR_LENGTH = 320
MAX_CLASS_COUNT = 40  # of a confusion matrix
CELL_SIZE = 38
GAP = 24  # around a confusion matrix
TOP = 36  # of its first row
DARKEST_COLOR = (8, 69, 148)


def truncate_text(text: str, max_length: int = 24) -> str:
    text = re.sub(r"[\x00-\x1f\ud800-\udfff]", "?", text)  # invalid in XML
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


@dataclass
class Drawing:
    width: float
    height: float
    boxes: list[tuple[float, float, float, float, str]] = field(default_factory=list)
    lines: list[tuple[Sequence[tuple[float, float]], str]] = field(default_factory=list)
    texts: list[tuple[float, float, str, str, str, bool]] = field(default_factory=list)

    def add_box(self, x: float, y: float, width: float, height: float, color: str) -> None:
        self.boxes.append((x, y, width, height, color))

    def add_text(
        self, x: float, y: float, text: str, anchor: str = "start", color: str = TEXT_COLOR, is_vertical: bool = False
    ) -> None:
        self.texts.append((x, y, text, anchor, color, is_vertical))

    def render_svg(self) -> str:
        size = f'width="{self.width:.0f}" viewBox="0 0 {self.width:.0f} {self.height:.0f}"'
        font = f'font-family="sans-serif" font-size="{FONT_SIZE}"'
        elements = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>']
        for x, y, width, height, color in [(0, 0, self.width, self.height, "#ffffff"), *self.boxes]:
            elements.append(f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{color}"/>')
        for points, color in self.lines:
            path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
            elements.append(f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="1.5"/>')
        for x, y, text, anchor, color, is_vertical in self.texts:
            transform = f"translate({x:.1f} {y:.1f}){' rotate(-90)' if is_vertical else ''}"
            style = f'text-anchor="{anchor}" dominant-baseline="central" fill="{color}"'
            elements.append(f'<text transform="{transform}" {style}>{escape(text)}</text>')
        return "\n".join([*elements, "</svg>"])

    def render_png(self) -> bytes:
        """Render the boxes and the text. Lines are omitted."""
        font = ImageFont.load_default(PNG_SCALE * FONT_SIZE)
        image = Image.new("RGB", (round(PNG_SCALE * self.width), round(PNG_SCALE * self.height)), "white")
        for x, y, width, height, color in self.boxes:
            ImageDraw.Draw(image).rectangle([PNG_SCALE * edge for edge in (x, y, x + width, y + height)], color)
        # Pillow draws only horizontal text, so a second pass draws on the rotated image.
        for is_rotated in (False, True):
            image = image.transpose(Image.Transpose.ROTATE_270) if is_rotated else image
            for x, y, text, anchor, color, is_vertical in self.texts:
                if is_vertical == is_rotated:
                    left = PNG_SCALE * x
                    top = PNG_SCALE * y
                    position = (image.width - top, left) if is_vertical else (left, top)
                    ImageDraw.Draw(image).text(position, text, color, font, PILLOW_ANCHORS[anchor])
        buffer = io.BytesIO()
        image.transpose(Image.Transpose.ROTATE_90).save(buffer, "PNG")
        return buffer.getvalue()


def render_line_chart(title: str, values: Sequence[float]) -> str:
    """Return an SVG plot of `values` by step, averaged down to at most `MAX_POINT_COUNT` points."""
    stride = math.ceil(len(values) / MAX_POINT_COUNT)
    means = {step: statistics.fmean(values[step : step + stride]) for step in range(0, len(values), stride)}
    means = {step: mean for step, mean in means.items() if math.isfinite(mean)}
    low = min(means.values(), default=0)
    high = max(means.values(), default=0)
    left = 52
    right = 290
    top = 30
    bottom = 145
    x_scale = (right - left) / max(1, max(means, default=0))
    y_scale = (bottom - top) / (high - low or 1)
    points = [(left + step * x_scale, bottom - (mean - low) * y_scale) for step, mean in means.items()]
    axes = [(left, top), (left, bottom), (right, bottom)]
    drawing = Drawing(width=300, height=170, lines=[(axes, AXIS_COLOR), (points, SERIES_COLORS[1])])
    drawing.add_text(left, 12, title)
    drawing.add_text(left - 5, top, f"{high:.3g}", "end")
    drawing.add_text(left - 5, bottom, f"{low:.3g}", "end")
    drawing.add_text(right, bottom + 13, f"{len(values)} steps", "end")
    return drawing.render_svg()


def render_bar_chart(
    rows: Sequence[tuple[str, Sequence[float]]], number_format: str, legend: Sequence[str] = ()
) -> str:
    """Return an SVG chart of `rows`, each a name with one value, or with two if there is a `legend`."""
    names = [truncate_text(name, 40) for name, _ in rows]
    colors = SERIES_COLORS[-max(1, len(legend)) :]
    left = 12 + CHARACTER_WIDTH * max(map(len, names))
    top = 24 if legend else 0
    row_height = (BAR_HEIGHT + 2) * len(colors) + 7
    drawing = Drawing(width=left + MAX_BAR_LENGTH + 70, height=top + row_height * len(rows))
    scale = MAX_BAR_LENGTH / (max(value for _, values in rows for value in values) or 1)
    for index, (name, color) in enumerate(zip(legend, colors, strict=False)):
        drawing.add_box(left + 90 * index, 3, BAR_HEIGHT, BAR_HEIGHT, color)
        drawing.add_text(left + 90 * index + BAR_HEIGHT + 5, 3 + BAR_HEIGHT / 2, name)
    for row, (name, (_, values)) in enumerate(zip(names, rows, strict=True)):
        drawing.add_text(left - 6, top + (row + 0.5) * row_height - 2, name, "end")
        for index, (value, color) in enumerate(zip(values, colors, strict=True)):
            y = top + row * row_height + index * (BAR_HEIGHT + 2) + 2
            drawing.add_box(left, y, value * scale, BAR_HEIGHT, color)
            drawing.add_text(left + value * scale + 5, y + BAR_HEIGHT / 2, number_format.format(value))
    return drawing.render_svg()


def check_plot(file: Path, *, force: bool) -> None:
    if file.suffix.lower() not in (".png", ".svg"):
        raise UsageError(f"`plot` must end in .png or .svg, not {file.name}.")
    check_file_replaceable(file, force=force, option="plot")


def render_confusion_plot(matrices: Sequence[tuple[str, ConfusionMatrix]], order: Sequence[str], suffix: str) -> bytes:
    """Render the titled `matrices` side by side, with classes in `order`, in the format of `suffix`."""
    error_counts: Counter[str] = Counter()  # the false positives and false negatives of each class that occurs
    for true_class, label_counts in (item for _, matrix in matrices for item in matrix.items()):
        for label, count in label_counts.items():
            error_counts.update(dict.fromkeys((true_class, label), 0 if true_class == label else count))
    most_confused = dict(error_counts.most_common(MAX_CLASS_COUNT))
    classes = [name for name in dict.fromkeys([*order, *most_confused]) if name in most_confused]
    x_label = "Label"
    if len(error_counts) > len(classes):
        x_label += f" (the {len(classes)} most confused of {len(error_counts)})"
    names = [truncate_text(name) for name in classes]
    margin = 2 * GAP + CHARACTER_WIDTH * max(map(len, names))
    side = CELL_SIZE * len(classes)
    panel_width = margin + max(side, 220) + GAP
    drawing = Drawing(width=panel_width * len(matrices), height=TOP + side + margin)
    for index, (title, matrix) in enumerate(matrices):
        left = index * panel_width + margin
        drawing.add_text(left, TOP / 2, truncate_text(title[::-1], 32)[::-1])  # keeps the end of a path
        drawing.add_text(left - margin + GAP / 2, TOP + side / 2, "True class", "middle", is_vertical=True)
        drawing.add_text(left + side / 2, TOP + side + margin - GAP / 2, x_label, "middle")
        for row, (true_class, name) in enumerate(zip(classes, names, strict=True)):
            drawing.add_text(left - 6, TOP + (row + 0.5) * CELL_SIZE, name, "end")
            drawing.add_text(left + (row + 0.5) * CELL_SIZE, TOP + side + 6, name, "end", is_vertical=True)
            counts = Counter(matrix.get(true_class, {}))
            for column, label in enumerate(classes):
                _draw_cell(drawing, left + column * CELL_SIZE, TOP + row * CELL_SIZE, counts[label], counts.total())
    return drawing.render_png() if suffix.lower() == ".png" else drawing.render_svg().encode()


def _draw_cell(drawing: Drawing, x: float, y: float, count: int, row_total: int) -> None:
    fraction = count / max(1, row_total)
    color = "".join(f"{round(245 + fraction**0.7 * (channel - 245)):02x}" for channel in DARKEST_COLOR)
    drawing.add_box(x, y, CELL_SIZE - 1, CELL_SIZE - 1, f"#{color}")
    if count:
        text_color = "#ffffff" if fraction > 0.45 else TEXT_COLOR
        drawing.add_text(x + CELL_SIZE / 2, y + CELL_SIZE / 2, str(count), "middle", text_color)
