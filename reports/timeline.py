"""Searches of the split-K semaphore and their counterexamples: as text, as pictures and as a page."""

import struct
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from zeroulp.reports.palette import BLUE, GREY, ORANGE
from zeroulp.reports.templating import data_url, render
from zeroulp.reports.text import aligned, count

Data = Mapping[str, Any]
"""A search, a counterexample or a step, as the command's JSON holds it."""

_MOST_STEPS, _MOST_WAITING = 24, 8
_PALE = "#eeeeee"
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
    ]
    if search["launches"] > 1:
        setting.append(f"{search['launches']} launches")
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
            lock = step["locks"][timeline["lock_of_tile"][step["tile"]]]
            buffer = _number(step["buffers"][step["tile"]])
            rows.append([str(number), _block(step), _words(timeline, step)[0], str(lock), buffer])
    lines = [*aligned(rows), _failure(timeline)]
    return [f"({count(skipped, 'earlier step')} left out)", *lines] if skipped else lines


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

    def box(lane: int, column: int, text: str, fill: str, span: int = 1) -> None:
        edge = BLUE if fill == "white" else fill
        axes.barh(lane, span - 0.06, 0.84, column - 0.47, color=fill, edgecolor=edge, zorder=2)
        ink, weight = ("white", "bold") if fill == ORANGE else ("black", "normal")
        axes.text(column, lane, text, ha="center", va="center", fontsize=7, color=ink, weight=weight)

    axes.hlines(range(len(blocks)), -0.5, across - 0.5, color="#cccccc", linewidth=0.6, zorder=1)
    for column, step in enumerate(columns[1:], 1):
        if step["action"] == "relaunch":
            axes.vlines(column, -0.5, len(blocks) - 0.5, color=GREY, linestyle="--", zorder=1)
            middle = (len(blocks) - 1) / 2
            axes.text(column, middle, "next launch", ha="center", fontsize=7, backgroundcolor="white")
        else:
            fails = column == last and timeline["failure"]["kind"] == "wrong bits"
            label = f"{step['action']}\n{_words(timeline, step)[1]}"
            box(lanes.index(_block(step)), column, label, ORANGE if fails else "white")
    for entry in waiting:
        box(lanes.index(_block(entry)), last + 1, f"waits for {entry['split']}\nfor ever", ORANGE)
    for lane, values in enumerate(memory.values(), len(blocks)):
        column = 0
        for value, run in groupby(values):
            span = len(list(run))
            box(lane, column, value, _PALE, span)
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
    tools = {"describe": describe, "render_text": render_text, "data_url": data_url}
    return render("semaphore.html", verdict=verdict, searches=searches, pictures=pictures, **tools)
