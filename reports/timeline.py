"""Searches of the split-K semaphore and their counterexamples: as text, as pictures and as a page."""

import base64
import struct
from collections.abc import Mapping, Sequence
from html import escape
from itertools import groupby
from typing import Any

from zeroulp.reports.text import count

Data = Mapping[str, Any]
"""A search, a counterexample or a step, as the command's JSON holds it."""

_MOST_STEPS, _MOST_WAITING = 24, 8
_BLUE, _ORANGE, _GREY, _PALE = "#0072b2", "#d55e00", "#666666", "#eeeeee"
_ORDERS = {"grid": "grid order", "tile": "split order within each tile", "any": "any order"}

# For each action: its sentence, and the value under its name in a picture.
_ACTIONS = {
    "start": ("starts, and computes {x}", "{x}"),
    "acquire": ("acquires: lock {lock} holds {held}", "sees {held}"),
    "add": ("adds {addend}, and has {x}", "{x}"),
    "store": ("stores {x}, not yet visible", "pending"),
    "visible": ("its store becomes visible", "{x}"),
    "release": ("releases: lock {lock} = {held}", "lock = {held}"),
    "post": ("sets lock {lock} = {held} without release", "lock = {held}"),
    "output": ("writes the output {x}", "{x}"),
    "reset": ("resets lock {lock}", "lock = 0"),
    "atomic": ("adds {x} atomically", "{x}"),
}
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>The split-K semaphore</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; margin: 2em auto; max-width: 80em; padding: 0 1em }}
figure, pre {{ margin: 0; overflow-x: auto }}
img {{ max-width: 100% }}
</style>
<h1>The split-K semaphore</h1>
<p><b>{verdict}</b></p>
{sections}
</html>
"""


def _number(bits: str) -> str:
    return f"{struct.unpack('>f', bytes.fromhex(bits[2:]))[0]:.7g}".replace("nan", "NaN")


def _block(entry: Data) -> str:
    return f"tile {entry['tile']} split {entry['split']}"


def _words(timeline: Data, step: Data) -> list[str]:
    lock = timeline["lock_of_tile"][step["tile"]]
    addend = f"the buffer's {_number(step['buffers'][step['tile']])}" if step["split"] else "+0"
    fields = {"x": _number(step["value"]), "lock": lock, "held": step["locks"][lock], "addend": addend}
    return [template.format(**fields) for template in _ACTIONS[step["action"]]]


def _window(timeline: Data) -> tuple[int, list[Data]]:
    """How many early steps are left out, and the memory after them followed by the steps that are shown."""
    skipped = max(len(timeline["steps"]) - _MOST_STEPS, 0)
    return skipped, [timeline["initial"], *timeline["steps"]][skipped:]


def _failure(timeline: Data) -> str:
    return f"{timeline['failure']['kind'].capitalize()}: {timeline['failure']['text']}."


def describe(search: Data) -> list[str]:
    """What was searched, how, and with what result."""
    fewest, most = search["resident"]
    setting = [
        f"{count(search['splits'], 'split')} of {count(search['tiles'], 'tile')}",
        count(most, "resident block") if fewest == most else f"{fewest} to {most} resident blocks",
        f"started in {_ORDERS[search['order']]}",
        *([f"{search['launches']} launches"] if search["launches"] > 1 else []),
    ]
    exhaustive, timeline = search["exhaustive"], search["counterexample"]
    if exhaustive:
        method = f"Exhaustive search of {count(search['states'], 'state')}"
    else:
        method = f"Random search of {count(search['runs'], 'schedule')} (seed {search['seed']})"
    if timeline and exhaustive:
        result = f"a shortest counterexample has {count(len(timeline['steps']), 'step')}"
    elif timeline:
        result = f"a counterexample has {count(len(timeline['steps']), 'step')}, and shorter ones may exist"
    else:
        which = "every interleaving" if exhaustive else "each one"
        result = f"{which} ends, gives the oracle's bits and leaves the locks at zero"
    return [search["summary"], ", ".join(setting) + ".", f"{method}: {result}."]


def render_text(timeline: Data) -> list[str]:
    """A line for each step, with its tile's lock and buffer afterwards, and then the failure."""
    skipped, (_, *steps) = _window(timeline)
    rows = [["step", "block", "event", "lock", "buffer"]]
    for number, step in enumerate(steps, skipped + 1):
        if step["action"] == "relaunch":
            rows.append([str(number), "", "the next launch begins, with new data", "", ""])
        else:
            lock, buffer = (
                step["locks"][timeline["lock_of_tile"][step["tile"]]],
                step["buffers"][step["tile"]],
            )
            rows.append([str(number), _block(step), _words(timeline, step)[0], str(lock), _number(buffer)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [
        *([f"({count(skipped, 'earlier step')} left out)"] if skipped else []),
        *lines,
        _failure(timeline),
    ]


def render_picture(timeline: Data, title: str) -> bytes:
    """PNG bytes: a lane for each block, lock and buffer, and a column for each step."""
    from matplotlib.figure import Figure  # slow to import, and text does without it

    from zeroulp.reports.plots import png

    skipped, columns = _window(timeline)
    waiting, last = timeline["waiting"][:_MOST_WAITING], len(columns) - 1
    acting = [entry for entry in [*columns[1:], *waiting] if entry["tile"] is not None]
    blocks = sorted({(entry["tile"], entry["split"]) for entry in acting})
    tiles = sorted({tile for tile, _ in blocks})
    locks = sorted({timeline["lock_of_tile"][tile] for tile in tiles})
    memory = {f"lock {lock}": [str(column["locks"][lock]) for column in columns] for lock in locks}
    memory |= {f"buffer {tile}": [_number(column["buffers"][tile]) for column in columns] for tile in tiles}
    lanes = [*(f"tile {tile} split {split}" for tile, split in blocks), *memory]

    # Margins and cells are fixed, in inches, so that text fits whatever the number of steps.
    across = len(columns) + bool(waiting)
    left, bottom, top, plot_width, plot_height = 1.1, 0.45, 0.65, 0.92 * across, 0.42 * len(lanes)
    width, height = max(left + plot_width + 0.1, 8.0), bottom + plot_height + top
    figure = Figure((width, height), dpi=130)
    axes = figure.add_axes((left / width, bottom / height, plot_width / width, plot_height / height))
    figure.text(0.1 / width, 1 - 0.25 / height, title, fontsize=10, weight="bold")
    figure.text(0.1 / width, 1 - 0.48 / height, _failure(timeline), fontsize=9)

    def box(lane: int, column: int, text: str, edge: str, fill: str, span: int = 1) -> None:
        axes.barh(lane, span - 0.06, 0.84, column - 0.47, color=fill, edgecolor=edge, zorder=2)
        ink, weight = ("white", "bold") if fill == _ORANGE else ("black", "normal")
        axes.text(column, lane, text, ha="center", va="center", fontsize=7, color=ink, weight=weight)

    axes.hlines(range(len(blocks)), -0.5, across - 0.5, color="#cccccc", linewidth=0.6, zorder=1)
    for column, step in enumerate(columns[1:], 1):
        if step["action"] == "relaunch":
            axes.vlines(column, -0.5, len(blocks) - 0.5, color=_GREY, linestyle="--", zorder=1)
            axes.text(
                column, (len(blocks) - 1) / 2, "next launch", ha="center", fontsize=7, backgroundcolor="white"
            )
        else:
            fails = column == last and timeline["failure"]["kind"] == "wrong bits"
            label = f"{step['action']}\n{_words(timeline, step)[1]}"
            box(lanes.index(_block(step)), column, label, *((_ORANGE,) * 2 if fails else (_BLUE, "white")))
    for entry in waiting:
        box(lanes.index(_block(entry)), last + 1, f"waits for {entry['split']}\nfor ever", _ORANGE, _ORANGE)
    for lane, values in enumerate(memory.values(), len(blocks)):
        column = 0
        for value, run in groupby(values):
            span = len(list(run))
            box(lane, column, value, _PALE, _PALE, span)
            column += span

    axes.set(xlim=(-0.5, across - 0.5), ylim=(len(lanes) - 0.5, -0.5))
    axes.set_xticks(range(len(columns)), ["before", *(str(skipped + i) for i in range(1, len(columns)))])
    axes.set_yticks(range(len(lanes)), lanes)
    axes.set_xlabel(f"step ({skipped:,} earlier left out)" if skipped else "step", fontsize=8)
    axes.tick_params(labelsize=8, length=0)
    axes.spines[:].set_visible(False)
    return png(axes)


def render_page(verdict: str, searches: Sequence[Data], pictures: Mapping[str, bytes]) -> str:
    """One HTML page that needs no other file. `pictures` go by the names of their searches."""
    parts = []
    for search in searches:
        parts.append(f"<h2>{escape(search['name'])}</h2>")
        parts.append(f"<p>{'<br>'.join(map(escape, describe(search)))}</p>")
        if timeline := search["counterexample"]:
            source = "data:image/png;base64," + base64.b64encode(pictures[search["name"]]).decode()
            steps = escape("\n".join(render_text(timeline)))
            parts.append(f'<figure><img src="{source}" alt="{escape(_failure(timeline))}"></figure>')
            parts.append(f"<details><summary>The steps in words</summary><pre>{steps}</pre></details>")
    return _PAGE.format(verdict=escape(verdict), sections="\n".join(parts))
