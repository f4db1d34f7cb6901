"""Contact sheets: captioned rows of images in one PNG."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sista_edge.runtime.data.decoding import Pixels, encode_png

GAP = 4
CAPTION_HEIGHT = 22


def render_contact_sheet(rows: Sequence[tuple[str, Pixels]], cell_size: int = 96, software: str | None = None) -> bytes:
    """Return a PNG of `rows`, each a caption (or "") and a batch. `software` is stored as metadata."""
    pitch = cell_size + GAP
    height = GAP + sum(pitch + (CAPTION_HEIGHT if caption else 0) for caption, _ in rows)
    sheet = Image.new("RGB", (GAP + pitch * max(len(images) for _, images in rows), height), "white")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(15)
    top = GAP
    for caption, images in rows:
        if caption:
            draw.text((GAP, top + 2), caption, "black", font)
            top += CAPTION_HEIGHT
        # Nearest-neighbor upscaling shows the exact pixels of the classifier's input.
        resample = Image.Resampling.NEAREST if images.shape[1] <= cell_size else Image.Resampling.BILINEAR
        for column, image in enumerate(images):
            sheet.paste(Image.fromarray(image).resize((cell_size, cell_size), resample), (GAP + column * pitch, top))
        top += pitch
    return encode_png(np.asarray(sheet), software)
