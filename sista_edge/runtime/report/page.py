"""report.html: a self-contained page that describes one adaptation."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

from sista_edge.runtime.data.decoding import Pixels, encode_png
from sista_edge.runtime.report.charts import render_bar_chart, render_line_chart
from sista_edge.runtime.report.files import SIGNATURE

if TYPE_CHECKING:
    from sista_edge.runtime.adapt.guard import ValidationResult

MAX_CLASS_COUNT = 30
AGREEMENT_NOTE = "Only validation labels give an accuracy. Use eval to measure one."
PREVIEW_NOTE = "If the last rows do not resemble your domain, the classifier has not learned it."
LOSS_NOTE = "A classifier's loss can rise for a while, because its terms tighten as it learns."
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="$signature">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Adaptation report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 64rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
.kept, .refused { padding: .7rem 1rem; border-left: 4px solid #2e8540; background: #edf7ef }
.refused { border-color: #c77700; background: #fdf4e3 }
.aside { color: #555 }
th { text-align: left; font-weight: normal; color: #555; padding-right: 1.5rem; overflow-wrap: normal }
figure { margin: 0 0 .8rem }
img { width: 96px; margin: 2px; vertical-align: top }
img.small { image-rendering: pixelated }
svg { max-width: 100% }
</style>
<h1>Adaptation report</h1>""".replace("$signature", SIGNATURE)


@dataclass(frozen=True)
class Report:
    outcome: str
    facts: Mapping[str, str]
    notes: Sequence[str]
    validation: "ValidationResult"
    classes: Sequence[str]
    has_target_set: bool
    images: Mapping[str, Pixels]  # by caption
    losses: Mapping[str, Sequence[float]]  # by stage
    seconds: Mapping[str, float]  # by stage

    def render_html(self) -> bytes:
        return "\n".join([HEAD, *self._render_body(), "</html>\n"]).encode(errors="replace")

    def _render_body(self) -> Iterator[str]:
        validation = self.validation
        yield f'<p class="{"refused" if validation.objection else "kept"}">{escape(self.outcome)}</p>'
        yield _render_table(self.facts)
        yield from (f"<p>{escape(note)}</p>" for note in self.notes)
        yield "<h2>The guard</h2>"
        decision = f"Rejected: {validation.objection}" if validation.objection else "Accepted"
        agreement = f"{validation.source_agreement:.0%} after"
        estimates = validation.describe_estimates().capitalize()
        yield _render_table({"Decision": decision, "On the target domain": estimates, "On source samples": agreement})
        yield _render_aside(AGREEMENT_NOTE)
        yield "<h2>Shot and twins</h2>"
        yield _render_aside(PREVIEW_NOTE)
        yield from (_render_figure(caption, pixels) for caption, pixels in self.images.items())
        if self.losses:
            yield "<h2>Losses</h2>"
            yield from (render_line_chart(stage, values) for stage, values in self.losses.items())
            yield _render_aside(LOSS_NOTE)
        yield from self._render_class_balance()
        yield "<h2>Time per stage</h2>"
        yield render_bar_chart([(stage, [seconds]) for stage, seconds in self.seconds.items()], "{:.1f} s")

    def _render_class_balance(self) -> Iterator[str]:
        counts = list(zip(self.classes, self.validation.labels_before, self.validation.labels_after, strict=True))
        most_frequent = set(sorted(counts, key=lambda row: -max(row[1:]))[:MAX_CLASS_COUNT])
        image_count = sum(self.validation.labels_after)
        rows = [(row[0], [count / image_count for count in row[1:]]) for row in counts if row in most_frequent]
        caption = f"The labels given to {image_count} {'of your images' if self.has_target_set else 'twins'}."
        if len(rows) < len(self.classes):
            caption += f" These are the {len(rows)} commonest classes."
        yield "<h2>Class balance</h2>"
        yield _render_aside(caption)
        yield render_bar_chart(rows, "{:.1%}", legend=("Before", "After"))


def _render_aside(text: str) -> str:
    return f'<p class="aside">{escape(text)}</p>'


def _render_table(rows: Mapping[str, str]) -> str:
    cells = (f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>" for name, value in rows.items())
    return f"<table>{''.join(cells)}</table>"


def _render_figure(caption: str, pixels: Pixels) -> str:
    attributes = ' class="small"' if pixels.shape[1] <= 96 else ""
    encoded_images = (base64.b64encode(encode_png(image)).decode() for image in pixels)
    elements = (f'<img{attributes} alt="" src="data:image/png;base64,{data}">' for data in encoded_images)
    return f"<figure><figcaption>{escape(caption)}</figcaption>{''.join(elements)}</figure>"
