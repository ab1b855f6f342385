"""A layout as one offline page that answers on hover and tap."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from zeroulp.reports.layouts import images
from zeroulp.reports.layouts.grid import Grid
from zeroulp.reports.layouts.scene import Scene
from zeroulp.reports.text import printable


def render(scene: Scene, grids: Sequence[Grid]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1] / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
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
    return environment.get_template("layout.html").render(
        title=scene.title,
        svg=images.svg(scene),
        fields=[(printable(name), size) for name, size in grids[0].holder[: len(grids[0].thread)]],
        data={"grids": tables, "bands": [band._asdict() for band in scene.bands]},
    )
