"""The matrix of planted faults against checks, as a picture and as tables."""

import re
import textwrap
from dataclasses import dataclass
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from zeroulp.conformance.results import Check, FaultMatrix, FaultResult
from zeroulp.reports.palette import BLUE, GREY
from zeroulp.reports.plots import png
from zeroulp.reports.text import printable


class _Mark(NamedTuple):
    word: str
    sign: str
    ink: str = "#333333"
    fill: str = "#f0f0f0"


_CAUGHT, _MISSED = _Mark("caught", "✓", "white", BLUE), _Mark("missed", "✗", "#7a3000", "#fbdcc0")
_UNPROVOKED, _ABSENT = _Mark("same bits", "="), _Mark("", "", fill="white")
_FALSE_ALARM, _PASSES = _Mark("rejects", "rejects", "white", "#222222"), _Mark("passes", "passes")
_MOOT = _Mark("(caught)", "(✓)")
_NAMED = {
    "proved": _CAUGHT._replace(word="proved"),
    "hint": _Mark("hint", "hint", "black", "#bfe0f5"),
    None: _MISSED._replace(word="no"),
}
_LEGEND = {
    _CAUGHT: "caught, or cause proved",
    _MISSED: "missed",
    _UNPROVOKED: "changes no bit on everyday input; not counted",
    _MOOT: "rejects the correct kernel too",
}
_FOOTNOTE = (
    "zeroulp runs its own cases. The other checks run on everyday input, with atol scaled to the size of "
    "their projects' data."
)

# In pixels of a picture 900 wide.
_WIDTH, _LABELS, _ROW, _HEADING, _GAP, _FOOT = 900, 335, 17, 44, 12, 40
_OUR_COLUMN, _WIDEST_COLUMN = 44, 96


@dataclass(frozen=True)
class _Column:
    project: str
    rule: str
    control: _Mark
    marks: list[_Mark]

    @property
    def score(self) -> str:
        if self.control == _FALSE_ALARM:
            return "–"
        tried = [mark for mark in self.marks if mark not in (_ABSENT, _UNPROVOKED)]
        return f"{sum(mark.sign == _CAUGHT.sign for mark in tried)}/{len(tried)}"


@dataclass(frozen=True)
class _Group:
    """One kernel's faults, with our two columns and those of other projects."""

    kernel: str
    faults: list[str]
    ours: list[_Column]
    theirs: list[_Column]

    @property
    def controlled(self) -> bool:
        return any(column.control != _ABSENT for column in self.theirs)

    @property
    def height(self) -> int:
        return _HEADING + _ROW * (len(self.faults) + self.controlled + 1) + _GAP


def _groups(matrix: FaultMatrix) -> list[_Group]:
    groups = []
    for kernel in dict.fromkeys(fault.kernel for fault in matrix.faults):
        faults = [fault for fault in matrix.faults if fault.kernel == kernel]
        controls = [control.checks for control in matrix.controls if control.kernel == kernel]
        ours = [
            _Column("zeroulp", "caught", _ABSENT, [_our_mark(fault.status) for fault in faults]),
            _Column("zeroulp", "named", _ABSENT, [_naming_mark(fault) for fault in faults]),
        ]
        applied = [check for check in matrix.checks if any(check.name in fault.checks for fault in faults)]
        theirs = [_their_column(check, faults, controls) for check in applied]
        groups.append(_Group(kernel, [printable(fault.about) for fault in faults], ours, theirs))
    return groups


def _our_mark(status: str) -> _Mark:
    return {"caught": _CAUGHT, "survived": _MISSED}.get(status, _Mark(status, status))


def _naming_mark(fault: FaultResult) -> _Mark:
    return _NAMED[fault.named] if fault.status == "caught" else _ABSENT


def _their_column(check: Check, faults: list[FaultResult], controls: list[dict[str, bool]]) -> _Column:
    name = check.name
    alarms = [control[name] for control in controls if name in control]

    def mark(fault: FaultResult) -> _Mark:
        if name not in fault.checks:
            return _ABSENT
        if fault.checks[name]:
            return _MOOT if any(alarms) else _CAUGHT
        return _MISSED if fault.provoked else _UNPROVOKED

    control = _FALSE_ALARM if any(alarms) else _PASSES if alarms else _ABSENT
    return _Column(check.project, check.rule, control, [mark(fault) for fault in faults])


def fault_table(matrix: FaultMatrix) -> list[list[list[str]]]:
    """A table for each kernel. Other projects' checks are numbered, and its last rows say which is which."""
    tables = []
    for group in _groups(matrix):
        ours, theirs = group.ours, group.theirs
        rows = [[group.kernel, "zeroulp", "named", *(str(n) for n in range(1, len(theirs) + 1))]]
        for i, about in enumerate(group.faults):
            rows.append([about, *(c.marks[i].word for c in ours), *(c.marks[i].sign for c in theirs)])
        rows.append(["total", *(column.score for column in ours), *(c.score.split("/")[0] for c in theirs)])
        for n, column in enumerate(theirs, 1):
            alarm = "; rejects the correct kernel" if column.control == _FALSE_ALARM else ""
            rows.append([f"  {n} {column.project}: {column.rule}{alarm}", *[""] * len(ours + theirs)])
        tables.append(rows)
    return tables


def fault_matrix(matrix: FaultMatrix) -> bytes:
    """A PNG to be shown 900 pixels wide. It has twice as many, for dense screens."""
    groups = _groups(matrix)
    height = sum(group.height for group in groups) + _FOOT + _GAP
    figure = Figure((_WIDTH / 72, height / 72), dpi=144)  # so that a point is one of those pixels
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, _WIDTH), ylim=(height, 0))
    axes.set_axis_off()
    top = 4
    for group in groups:
        _draw_group(axes, group, top)
        top += group.height
    left = 8.0
    for mark, meaning in _LEGEND.items():
        _draw_cell(axes, mark, left, top, 28)
        _write(axes, left + 33, top + _ROW / 2, meaning, size=10.5)
        left += 60 + 5.6 * len(meaning)
    is_simulated = any(fault.device == "simulated" for fault in matrix.faults)
    footnote = f"Simulated on a CPU. {_FOOTNOTE}" if is_simulated else _FOOTNOTE
    _write(axes, 8, top + _ROW + 14, footnote, size=10.5, color=GREY)
    return png(axes)


def _draw_group(axes: Axes, group: _Group, top: float) -> None:
    first = top + _HEADING
    labels = [*group.faults, "no fault: the correct kernel"] if group.controlled else group.faults
    last = first + _ROW * (len(labels) + 0.5)
    _write(axes, 8, first - 11, group.kernel, size=13, weight="bold")
    axes.hlines(first - 1, 8, _WIDTH - 8, color=GREY, linewidth=0.8)
    for i, label in enumerate(labels):
        text = _write(axes, 8, first + _ROW * (i + 0.5), label, size=11)
        if (width := text.get_window_extent().width / 2) > _LABELS - 12:
            text.set_fontsize(11 * (_LABELS - 12) / width)
    _write(axes, _LABELS - 6, last, "total", size=10.5, ha="right", color=GREY)
    _write(axes, _LABELS + _OUR_COLUMN, top + 21, "zeroulp", size=11, ha="center", weight="bold")

    left = float(_LABELS)
    room = (_WIDTH - 12 - _LABELS - 2 * _OUR_COLUMN) / max(len(group.theirs), 1)
    for i, column in enumerate(group.ours + group.theirs):
        is_ours = i < len(group.ours)
        width = _OUR_COLUMN if is_ours else min(room, _WIDEST_COLUMN)
        heading = column.rule if is_ours else _wrap(column, width)
        _write(axes, left + width / 2, first - 4, heading, size=9.5, ha="center", va="bottom")
        for row, mark in enumerate([*column.marks, column.control]):
            _draw_cell(axes, mark, left, first + _ROW * row, width)
        _write(axes, left + width / 2, last, column.score, size=10.5, ha="center", weight="bold")
        left += width + 6 if column is group.ours[-1] else width


def _wrap(column: _Column, width: float) -> str:
    letters, project = int(width / 5.2), column.project
    if len(project) > letters:
        project = re.sub(r"(?<=[a-z])(?=[A-Z])", "\n", project)
    clauses = re.sub(r"([<>]) ", "\\1\N{NO-BREAK SPACE}", column.rule).split(", ")
    return "\n".join([project, *(line for clause in clauses for line in textwrap.wrap(clause, letters))])


def _draw_cell(axes: Axes, mark: _Mark, left: float, top: float, width: float) -> None:
    if mark != _ABSENT:
        axes.add_artist(Rectangle((left + 1, top + 1), width - 2, _ROW - 2, facecolor=mark.fill))
        size = 12 if len(mark.sign) == 1 else 9.5
        _write(axes, left + width / 2, top + _ROW / 2 + 1, mark.sign, size=size, ha="center", color=mark.ink)


def _write(axes: Axes, x: float, y: float, text: str, **style: Any) -> Any:
    return axes.text(x, y, text, parse_math=False, **{"va": "center", **style})
