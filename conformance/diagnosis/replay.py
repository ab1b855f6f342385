"""Running part of a problem again, as the model would or as a faulty kernel might."""

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from inspect import getmembers
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL, Kind
from zeroulp.conformance.diagnosis.words import listed
from zeroulp.conformance.samples import evenly_spaced
from zeroulp.simulator.formats import Array, bits, type_name
from zeroulp.simulator.layouts.core import Layout
from zeroulp.simulator.matrices import narrow
from zeroulp.simulator.models.model import Part, Tensors
from zeroulp.simulator.oracles import Oracle

Hint = tuple[Kind, str]


def equal_parts(tensors: Sequence[Tensors], height: int) -> list[Part]:
    return [Part(range(i * height, (i + 1) * height), x, i * height) for i, x in enumerate(tensors)]


def unchanged(_: "Replay", x: Array) -> Array:
    return x


def _narrowed(replay: "Replay", x: Array) -> Array:
    return narrow(x, replay.out_dtype)


@dataclass(frozen=True)
class Replay:
    """Some rows and columns of one part, as a small problem of their own. A fault replaces fields of it."""

    subject: "Subject"
    index: int
    rows: Array
    """Counted from the part's origin."""
    cols: Array
    tensors: Tensors
    steps: Any
    """The model's own frozen object."""
    oracle: Oracle
    out_dtype: str
    right: Array
    """The whole of `out` as the model gives it."""
    compute: Callable[["Replay"], Array | dict[str, Array]]
    """The sums. With several outputs it gives all by name, and only `out` passes through the later stages."""
    finish: Callable[["Replay", Array], Array] = unchanged
    store: Callable[["Replay", Array], Array] = _narrowed

    @property
    def parts(self) -> Sequence[Part]:
        return self.subject.parts

    @property
    def whole(self) -> Tensors:
        return self.parts[self.index].tensors

    def put(self, **tensors: Array) -> "Replay":
        return replace(self, tensors={**self.tensors, **tensors})

    def set(self, **choices: Any) -> "Replay":
        """With other values in fields of its steps."""
        return replace(self, steps=replace(self.steps, **choices))

    def overriding(self, **methods: Callable[..., Any]) -> "Replay":
        """With other methods in its steps."""
        return replace(self, steps=type("Faulty", (type(self.steps),), methods)(**vars(self.steps)))

    def then(self, change: Callable[[Array], Array]) -> "Replay":
        """With a further step on the float32 result."""
        return replace(self, finish=lambda replay, x: change(self.finish(replay, x)))

    def giving(self, out: Array) -> "Replay":
        return replace(self, compute=lambda _: out, finish=unchanged, store=unchanged)

    def run(self) -> dict[str, Array]:
        sums = self.compute(self)
        outputs = sums if isinstance(sums, dict) else {"out": sums}
        return outputs | {"out": self.store(self, self.finish(self, outputs["out"]))}


def remembering(replay: Replay) -> Replay:
    """Hypotheses that change only later stages, or that come to the same steps, then share the first stage.

    The steps must be hashable.
    """
    under = lru_cache(maxsize=4)(lambda steps: replay.compute(replace(replay, steps=steps)))

    def compute(r: Replay) -> Any:
        is_alike = r.tensors is replay.tensors and r.oracle is replay.oracle
        return (
            deepcopy(under(r.steps))
            if is_alike and type(r.steps) is type(replay.steps)
            else replay.compute(r)
        )

    return replace(replay, compute=compute)


Change = Callable[[Replay], Replay]


def choosing(**choices: Any) -> Change:
    """Give other values to fields of the steps."""
    return lambda r: r.set(**choices)


def instead(name: str, method: Callable[..., Any]) -> Change:
    """Replace a step."""
    return lambda r: r.overriding(**{name: method})


def around(name: str, wrapper: Callable[..., Any], *given: Any) -> Change:
    """Wrap a step. `wrapper` gets what is given here, then the step's method, then the method's arguments."""

    def change(r: Replay) -> Replay:
        method = getattr(type(r.steps), name)
        return r.overriding(**{name: lambda *arguments: wrapper(*given, method, *arguments)})

    return change


def before(name: str, change: Callable[[Any], Any]) -> Change:
    """Change a step's first argument."""
    return around(name, lambda method, steps, first, *rest: method(steps, change(first), *rest))


def after(name: str, change: Callable[[Any], Any]) -> Change:
    """Change a step's result."""
    return around(name, lambda method, *arguments: change(method(*arguments)))


@dataclass(frozen=True)
class Hypothesis:
    kind: Kind
    text: str
    """Completes "exact if …"."""
    change: Change
    is_filling: bool = False
    """It says that outputs hold one value, whatever the inputs."""
    fitted_values: int = 0
    """How many of the kernel's values it was made from."""
    constant: float | None = None
    """A gain or an addend that was read off the errors, if it says no more than that."""
    is_recipe: bool = False
    """It makes every choice of the steps, so it is never added to another legal variant."""

    def may_follow(self, first: "Hypothesis") -> bool:
        return not (self.is_recipe and first.kind == LEGAL)


def both(first: Hypothesis, second: Hypothesis) -> Hypothesis:
    """The second changes a replay before the first does."""
    return Hypothesis(
        second.kind if first.kind == LEGAL else first.kind,
        f"{first.text}, and {second.text}",
        lambda r: first.change(second.change(r)),
        fitted_values=first.fitted_values + second.fitted_values,
        constant=second.constant if first.constant is None else first.constant,
    )


@dataclass(frozen=True)
class Window:
    """Rows and columns of the output, both ascending."""

    rows: Array
    cols: Array

    def of(self, x: Array) -> Array:
        if len(self.cols) * 4 > x.shape[1]:  # whole rows are quicker to copy
            return x[self.rows][:, self.cols]
        return x[self.rows[:, None], self.cols]


def spread(indices: Array, count: int) -> Array:
    """Up to so many of them, evenly spaced, with the first and the last."""
    return np.unique(indices[evenly_spaced(len(indices), count)])


class Subject:
    """A failed comparison, with each output as a matrix. This class serves outputs that have no model."""

    steps: Any = None
    """The model's frozen object, which replays run."""
    has_last_rounding = True
    """Whether replays give the float32 result, before it is stored."""
    by_columns = True
    """Whether a replay can leave out columns. Only then may there be just one output."""
    screened_rows = 8
    bounded_rows = 256
    """How many rows, and columns, get their bounds on rounding at once."""
    usual_tile: Layout | None = None
    """Who holds which output in such kernels, if they work in tiles."""
    promotes_sums = False
    """Whether errors toward zero suggest that a tensor core kept its sum for too long."""
    adds_in_float32 = False

    def __init__(self, got: Tensors, want: Tensors, oracle: Oracle) -> None:
        self.got, self.want, self.oracle = self.as_matrices(got), self.as_matrices(want), oracle
        self.height, self.width = self.want["out"].shape
        self.everywhere = Window(np.arange(self.height), np.arange(self.width))
        self.out_dtype = type_name(want["out"])
        self.parts: Sequence[Part] = [Part(range(self.height))]

    def as_matrices(self, outputs: Tensors) -> Tensors:
        """With a row for each run along the last axis of `out`."""
        out = outputs["out"]
        height = max(out.size // max(out.shape[-1], 1), 1) if out.ndim else 1
        return {name: x.reshape(height, -1) for name, x in outputs.items()}

    def expecting(self, want: Tensors) -> "Subject":
        """The same kernel's outputs against other matrices."""
        other = copy(self)
        for name, _ in getmembers(type(self), lambda member: isinstance(member, cached_property)):
            vars(other).pop(name, None)
        other.want = want
        return other

    def owner(self, index: Sequence[int]) -> str:
        """Where an element of an output lies, in the operator's terms."""
        return ""

    def own_hint(self) -> Hint | None:
        """What large errors suggest in this operator."""
        return None

    def replay(self, index: int, rows: Array, cols: Array) -> Replay:
        right = Window(rows, cols).of(self.want["out"])
        return self.new_replay(index, rows, cols, {}, lambda _: right, store=unchanged)

    def new_replay(
        self, index: int, rows: Array, cols: Array, x: Tensors, *stages: Any, **named: Any
    ) -> Replay:
        shared = self.steps, self.oracle, self.out_dtype, self.want["out"]
        return Replay(self, index, rows, cols, x, *shared, *stages, **named)

    def replays(self, window: Window) -> list[Replay]:
        found = []
        for index, part in enumerate(self.parts):
            first, end = np.searchsorted(window.rows, [part.rows.start, part.rows.stop])
            if first < end:
                found.append(self.replay(index, window.rows[first:end] - part.origin, window.cols))
        return found

    def differing(self, outputs: Tensors, window: Window) -> Array:
        """Where the kernel's bits are not these. A difference in a further output counts for its row."""
        mask: Array = bits(window.of(self.got["out"])) != bits(outputs["out"])
        for name in self.got.keys() - {"out"}:
            theirs = self.got[name][window.rows]
            ours = outputs.get(name, self.want[name][window.rows])
            mask |= ours.shape != theirs.shape or (bits(theirs) != bits(ours)).any(axis=1, keepdims=True)
        return mask

    @cached_property
    def wrong(self) -> Array:
        mask: Array = bits(self.got["out"]) != bits(self.want["out"])
        for name in self.got.keys() - {"out"}:
            mask |= (bits(self.got[name]) != bits(self.want[name])).any(axis=1, keepdims=True)
        return mask

    @cached_property
    def box(self) -> Window:
        """The rows and the columns that hold a mismatch."""
        return Window(np.flatnonzero(self.wrong.any(axis=1)), np.flatnonzero(self.wrong.any(axis=0)))

    @cached_property
    def one_value(self) -> Array | None:
        """The value that every wrong output holds, if they all hold the same."""
        codes, row = bits(self.got["out"]), self.box.rows[0]
        first = codes[row, self.wrong[row].argmax(), None]
        return None if (self.wrong & (codes != first)).any() else first.view(self.got["out"].dtype)

    @cached_property
    def is_at_edge(self) -> bool:
        """Whether the mismatches fill the last rows, or the last columns, of a part or of the output."""
        rows, cols = self.box.rows, self.box.cols
        ends = np.setdiff1d(rows + 1, rows)  # of each run of rows
        last_rows = np.isin(ends, [part.rows.stop for part in self.parts]).all() and len(rows) < self.height
        last_cols = cols[-1] + 1 == self.width and len(cols) == cols[-1] + 1 - cols[0] < self.width
        return bool((last_rows or last_cols) and self.wrong.sum() > 0.9 * len(rows) * len(cols))

    @cached_property
    def focus(self) -> int:
        """The part in which hypotheses are screened."""
        return int(np.argmax([np.count_nonzero(self.wrong[p.rows.start : p.rows.stop]) for p in self.parts]))

    def around_mismatches(self, height: int, width: int, within: range | None = None) -> Window:
        """A window of about this size, in those rows, in which many outputs are wrong."""
        rows = self.box.rows
        rows = spread(rows[(rows >= within.start) & (rows < within.stop)] if within else rows, height)
        if not self.by_columns:
            return Window(rows, self.everywhere.cols)
        wrong = self.wrong[rows]
        cols = spread(np.flatnonzero(wrong.any(axis=0)), width)
        return Window(rows, np.union1d(cols, wrong.argmax(axis=1)))  # with a mismatch in every row

    @cached_property
    def screen(self) -> Window:
        return self.around_mismatches(self.screened_rows, 16, self.parts[self.focus].rows)

    def region_words(self, window: Window) -> str:
        sides = (window.rows, self.height, "row"), (window.cols, self.width, "column")
        words = [listed(some, count, noun) for some, count, noun in sides if len(some) < count]
        return " and ".join(words) or "every row and column"
