"""Outputs that hold the wrong element's value, or no result at all. These need no model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, permutations, product

import numpy as np

from zeroulp.conformance.diagnosis.kinds import Kind
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay, Subject, Window, unchanged
from zeroulp.conformance.diagnosis.words import first_few
from zeroulp.simulator.formats import Array, bits, widen

Move = Callable[[Array, Array], tuple[Array, Array]]
"""From an element's row and column to those of the value that it holds."""

_AXES = ("row", "column")
_NEAR = 2.0**-6
"""A move that leaves so little of the errors may need only a legal variant beside it."""


def swap_bits(index: Array, low: int, high: int) -> Array:
    different = (index >> low ^ index >> high) & 1
    return np.asarray(index ^ (different << low | different << high))


def _along(axis: int, change: Callable[[Array], Array]) -> Move:
    return (lambda r, c: (r, change(c))) if axis else (lambda r, c: (change(r), c))


def _exchange(row_bit: int, column_bit: int, r: Array, c: Array) -> tuple[Array, Array]:
    different = (r >> row_bit ^ c >> column_bit) & 1
    return r ^ different << row_bit, c ^ different << column_bit


def _transposed(size: int, r: Array, c: Array) -> tuple[Array, Array]:
    return r - r % size + c % size, c - c % size + r % size


def _swizzled(shift: int, mask: int, chunk: int, r: Array, c: Array) -> tuple[Array, Array]:
    return r, c ^ (r >> shift & mask) * chunk


def _repitched(read: int, written: int, r: Array, c: Array) -> tuple[Array, Array]:
    return np.divmod(r * read + c, written)


def _rotated(size: int, ways: int, index: Array) -> Array:
    return np.asarray(index - index % size + index % ways * (size // ways) + index % size // ways)


def _line_moves(noun: str) -> Iterator[tuple[str, Callable[[Array], Array]]]:
    """Moves of whole rows, or of whole columns."""
    for mask in sorted(range(1, 256), key=int.bit_count):
        yield f"each {noun} i holds the values of {noun} i xor {mask}", partial(np.bitwise_xor, mask)
    for low, high in combinations(range(8), 2):
        yield f"bits {low} and {high} of the {noun} index are swapped", partial(swap_bits, low=low, high=high)
    for step in (sign << power for power in range(8) for sign in (1, -1)):
        yield f"each {noun} i holds the values of {noun} i {step:+}", partial(np.add, step)
    for size, ways in permutations((2, 4, 8, 16, 32, 64, 128), 2):
        if size > 2 * ways or size == 2 * ways > 4:
            yield f"each {size} {noun}s are dealt out to {ways} places in turn", partial(_rotated, size, ways)


def _moves(height: int, width: int) -> Iterator[tuple[str, Move]]:
    for axis, noun in enumerate(_AXES):
        yield from ((text, _along(axis, change)) for text, change in _line_moves(noun))
    for row_bit, column_bit in product(range(6), repeat=2):
        text = f"bit {row_bit} of the row index and bit {column_bit} of the column index are swapped"
        if (row_bit, column_bit) == (3, 0):
            text += " (a fragment's registers 1 and 2)"
        yield text, partial(_exchange, row_bit, column_bit)
    yield "the output is written column-major", lambda r, c: np.divmod(r * width + c, height)[::-1]
    yield "the output is read column-major", lambda r, c: np.divmod(c * height + r, width)
    for pitch in {width + -width % multiple for multiple in (4, 8, 16, 32, 64, 128)} - {width}:
        yield f"rows are written {pitch} apart, but read as dense", partial(_repitched, width, pitch)
        yield f"rows are written dense, but read {pitch} apart", partial(_repitched, pitch, width)
    for size in (4, 8, 16, 32, 64, 128):
        yield f"each {size}×{size} tile is transposed", partial(_transposed, size)
    for shift, mask in ((0, 7), (1, 3), (2, 1), (0, 3), (0, 1)):
        for chunk in (4, 8, 16):
            text = f"a swizzle of {mask + 1} chunks of {chunk} columns is not undone"
            yield text, partial(_swizzled, shift, mask, chunk)


def _fetch(right: Array, move: Move, rows: Array, cols: Array) -> Array:
    """What lies past an edge is taken to be zero, as the products of padding are."""
    r, c = np.broadcast_arrays(*move(rows, cols))
    inside = (r >= 0) & (r < right.shape[0]) & (c >= 0) & (c < right.shape[1])
    return np.asarray((bits(right)[r * inside, c * inside] * inside).view(right.dtype))


def _moved(move: Move, replay: Replay) -> Replay:
    subject, part = replay.subject, replay.parts[replay.index]
    right, places = replay.right[part.origin : part.rows.stop], (replay.rows[:, None], replay.cols)

    def compute(now: Replay) -> Array:
        if now.steps is subject.steps:
            return _fetch(right, move, *places)
        # Beside another hypothesis, the values that move are those that its steps give.
        rows, cols = (
            np.unique(x.clip(0, size - 1)) for x, size in zip(move(*places), right.shape, strict=True)
        )
        cols = cols if subject.by_columns else replay.cols
        varied = np.zeros(right.shape, right.dtype)
        varied[rows[:, None], cols] = replace(subject.replay(now.index, rows, cols), steps=now.steps).run()[
            "out"
        ]
        return _fetch(varied, move, *places)

    return replace(replay, compute=compute, finish=unchanged, store=unchanged)


def _lines_moved(subject: Subject, axis: int) -> Hypothesis | None:
    """Any rearrangement of whole rows, or of whole columns, read off the outputs."""
    got, want = (np.moveaxis(bits(x["out"]), axis, 0) for x in (subject.got, subject.want))
    lines, source = (subject.box.rows, subject.box.cols)[axis], np.arange(len(got))
    if got.shape[1] < 8 or not (want[:, :8] == got[lines[0], :8]).all(axis=1).any():
        return None
    owners = {hash(line.tobytes()): i for i, line in enumerate(want) if line.any()}
    source[lines] = [owners.get(hash(got[i].tobytes()), i) for i in lines]
    noun, examples = _AXES[axis], first_few((f"{i} ← {source[i]}" for i in lines), 4)

    def change(r: Replay) -> Replay:
        rows = r.rows + r.parts[r.index].origin
        window = Window(rows, source[r.cols]) if axis else Window(source[rows], r.cols)
        return r.giving(window.of(r.right))

    fitted = len(np.unique(source[lines]))  # one value of each line is enough to find it
    repeated = len(set(source[lines].tolist())) == 1 and lines[-1] == len(got) - 1
    text = f"{len(lines):,} of the {noun}s hold another {noun}'s values ({examples})"
    return Hypothesis("ragged_edge" if repeated else "permutation", text, change, fitted_values=fitted)


def move_faults(subject: Subject) -> Iterator[Hypothesis]:
    """The known moves that come near most screened mismatches; if none is exact, one read off them."""
    if subject.one_value is not None:  # one value everywhere comes from no rearrangement
        return
    part, window = subject.parts[subject.focus], subject.screen
    right, (i, j) = subject.want["out"][part.origin : part.rows.stop], np.nonzero(window.of(subject.wrong))
    got, found = bits(window.of(subject.got["out"]))[i, j], False
    values = widen(got.view(right.dtype))
    near = np.fmin(np.abs(values - widen(window.of(subject.want["out"])[i, j])), np.abs(values)) * _NEAR
    for text, move in _moves(*right.shape):
        moved = _fetch(right, move, window.rows[i] - part.origin, window.cols[j])
        is_equal = np.mean(bits(moved) == got) > 0.5
        found |= bool(is_equal)
        if is_equal or np.mean(np.abs(widen(moved) - values) < near) > 0.5:
            yield Hypothesis("permutation", text, partial(_moved, move))
    if not found:
        yield from filter(None, (_lines_moved(subject, axis) for axis in (0, 1)))


def unwritten(subject: Subject) -> Iterator[Hypothesis]:
    """Away from an edge NaN is left to the hints: it is a result as often as it is a filling."""
    value = subject.one_value
    if value is None or subject.wrong.sum() < 2 or (np.isnan(widen(value)) and not subject.is_at_edge):
        return
    text = f"the kernel writes no result, and leaves {widen(value).item():.6g} ({bits(value).item():#x})"
    yield Hypothesis(edge_or_race(subject), text, partial(filled, value), is_filling=True, fitted_values=1)


def filled(value: Array, r: Replay) -> Replay:
    return r.giving(np.broadcast_to(value, (len(r.rows), len(r.cols))))


def edge_or_race(subject: Subject) -> Kind:
    whole_line = subject.wrong[-1].all() or subject.wrong[:, -1].all()
    return "ragged_edge" if subject.is_at_edge or whole_line else "race"
