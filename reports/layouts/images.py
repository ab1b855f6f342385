"""A scene as SVG, PNG or HTML, written directly. Importing matplotlib would take longer than any of them."""

import hashlib
import importlib.util
import io
from base64 import urlsafe_b64encode
from collections.abc import Iterable, Sequence
from functools import cache
from html import escape
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from zeroulp.reports.layouts.grid import Grid
from zeroulp.reports.layouts.scene import Rectangle, Scene, Text
from zeroulp.reports.palette import PAPER
from zeroulp.reports.text import printable

_ANCHORS = {"start": "ls", "middle": "ms", "end": "rs"}


def svg(scene: Scene) -> str:
    """Each distinct row is defined once. Its id is a digest, so that pictures can share a notebook."""
    rows = [(y, _paths(row)) for y, row in scene.rectangles.items()]
    rows += [(y, _texts(row)) for y, row in scene.texts.items()]
    ids = {
        row: "z" + urlsafe_b64encode(hashlib.sha256(row.encode()).digest()[:6]).decode() for _, row in rows
    }
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" role="img" '
            f'width="{scene.width}" height="{scene.height}" viewBox="0 0 {scene.width} {scene.height}" '
            f'font-family="DejaVu Sans,Verdana,sans-serif" aria-label="{escape(scene.title)}">',
            "<defs>",
            *(f'<g id="{name}">{row}</g>' for row, name in ids.items()),
            f'</defs><rect width="100%" height="100%" fill="{PAPER}"/>',
            *(f'<use xlink:href="#{ids[row]}" y="{y}"/>' for y, row in rows),
            "</svg>\n",
        ]
    )


def _paths(row: Iterable[Rectangle]) -> str:
    paths: dict[str, list[str]] = {}
    for x, width, height, fill in row:
        paths.setdefault(fill, []).append(f"M{x} 0h{width}v{height}H{x}z")
    return "".join(f'<path fill="{fill}" d="{"".join(steps)}"/>' for fill, steps in paths.items())


def _texts(row: Sequence[Text]) -> str:
    styles: dict[tuple[int, str, str], list[str]] = {}
    for x, text, size, fill, anchor in row:
        styles.setdefault((size, fill, anchor), []).append(f'<text x="{x}">{escape(text)}</text>')
    return "".join(
        f'<g font-size="{size}" fill="{fill}" text-anchor="{anchor}">{"".join(texts)}</g>'
        for (size, fill, anchor), texts in styles.items()
    )


def html(title: str, notes: Sequence[str], figures: Sequence[Scene], grids: Sequence[Grid]) -> str:
    """One offline page that answers on hover and tap. Its text is HTML, so that it wraps to any screen."""
    from zeroulp.reports.templating import render  # Jinja is slow to import

    tables = [
        {
            "axes": [name for name, _ in grid.axes],
            "rows": grid.shape[0],
            "cell": grid.cell,
            "thread": grid.thread,
            "columns": list(grid.columns.items()),
        }
        for grid in grids
    ]
    data = {"grids": tables, "bands": [band._asdict() for scene in figures for band in scene.bands]}
    fields = grids[0].holder[: len(grids[0].thread)]
    return render(
        "layout.html",
        title=printable(title),
        notes=[printable(note) for note in notes],
        figures=[(scene.title, svg(scene)) for scene in figures],
        fields=fields,
        data=data,
    )


def png(scene: Scene) -> bytes:
    image = Image.new("RGB", (scene.width, scene.height), PAPER)
    draw, stencil = ImageDraw.Draw(image), cache(_stencil)
    for y, rectangles in scene.rectangles.items():
        for x, width, height, fill in rectangles:
            draw.rectangle((x, y, x + width - 1, y + height - 1), fill)
    for y, texts in scene.texts.items():
        for x, text, size, fill, anchor in texts:
            mask, left, top = stencil(text, size, anchor)
            draw.bitmap((x + left, y + top), mask, fill)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def _stencil(text: str, size: int, anchor: str) -> tuple[Image.Image, int, int]:
    left, top, right, bottom = map(int, _font(size).getbbox(text, anchor=_ANCHORS[anchor]))
    mask = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(mask).text((-left, -top), text, 255, _font(size), _ANCHORS[anchor])
    return mask, left, top


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """The font that matplotlib ships. Where a distribution has taken it out, Pillow finds the system's."""
    matplotlib = importlib.util.find_spec("matplotlib")
    assert matplotlib is not None
    file = Path(str(matplotlib.origin)).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"
    return ImageFont.truetype(str(file), size, layout_engine=ImageFont.Layout.BASIC)
