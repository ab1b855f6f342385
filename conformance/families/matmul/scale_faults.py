"""A matrix kernel that reads the wrong scale, or misuses the right one."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from zeroulp.conformance.diagnosis.kinds import Kind
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay
from zeroulp.conformance.families.matmul.subject import Multiplying, gathered, operand_rows
from zeroulp.conformance.families.scale_values import VALUE_FAULTS
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.scales import offset_128x4
from zeroulp.simulator.models.storage import Granularity

Reader = Callable[[Array, Array, Array], Array]
"""From the stored scales, and the right indices into them, to the scales that the kernel takes."""

_SIDES = {"A's": "a", "B's": "b", "A's and B's": "ab"}
_TILES = (8, 16, 32, 64, 128, 256)


def _read(sides: str, reader: Reader, r: Replay) -> Replay:
    for side in sides:
        name = f"scale_{side}"
        stored = r.whole[name]
        i = r.steps.scale_rows(name, operand_rows(side, r), stored)
        taken = reader(stored, *np.broadcast_arrays(i[:, None], np.arange(stored.shape[1])))
        r = r.put(**{name: taken.astype(stored.dtype)})
    return r


def _at(stored: Array, i: Array, k: Array) -> Array:
    return np.asarray(stored[i.clip(0, len(stored) - 1), k.clip(0, stored.shape[1] - 1)])


def _rows(change: Callable[[Array], Array]) -> Reader:
    return lambda stored, i, k: _at(stored, change(i), k)


def _blocks(change: Callable[[Array], Array]) -> Reader:
    return lambda stored, i, k: _at(stored, i, change(k))


Address = Callable[[Array, Array, int, int], Array]


def _row_major(multiple: int, i: Array, k: Array, rows: int, blocks: int) -> Array:
    return np.asarray(i * (blocks + -blocks % multiple) + k)


def _column_major(multiple: int, i: Array, k: Array, rows: int, blocks: int) -> Array:
    return np.asarray(k * (rows + -rows % multiple) + i)


def _pitched(step: int, i: Array, k: Array, rows: int, blocks: int) -> Array:
    return np.asarray(i * (blocks + step) + k)


def _tiled(i: Array, k: Array, rows: int, blocks: int) -> Array:
    return offset_128x4(i, k, blocks)


def _mislaid(written: Address, read: Address, padding: float, stored: Array, i: Array, k: Array) -> Array:
    places = written(*np.indices(stored.shape), *stored.shape)
    memory = np.zeros(places.max() + 2, stored.dtype)  # in e8m0 a zero byte is the least scale
    if padding:
        memory[:] = padding
    memory[places] = stored
    return np.asarray(memory[np.minimum(read(i, k, *stored.shape), len(memory) - 1)])


def _layouts(rows: int, blocks: int, depth: int) -> Iterator[tuple[str, Reader]]:
    by_rows, by_columns = partial(_row_major, 1), partial(_column_major, 1)
    yield "read transposed (row-major as column-major)", partial(_mislaid, by_rows, by_columns, 0)
    if rows != blocks:
        yield "read transposed (column-major as row-major)", partial(_mislaid, by_columns, by_rows, 0)
        yield "read with their two indices swapped", lambda stored, i, k: _at(stored, k, i)
    for step, words in ((-1, f"short, as with K/{depth} rounded down"), (1, "long")):
        pitched = partial(_mislaid, by_rows, partial(_pitched, step), 0)
        yield f"read with a pitch that is one too {words}", pitched
    others: list[tuple[str, Address, Address]] = [("in swizzled tiles of 128×4", _tiled, by_rows)]
    for multiple in (4, 8, 16, 32, 64, 128):
        if rows % multiple:
            others += [
                (f"column-major with a pitch padded to {multiple}", partial(_column_major, multiple), plain)
                for plain in (by_columns, by_rows)
            ]
        if blocks % multiple and multiple * depth <= 1024:
            others.append(
                (f"row-major with a pitch padded to {multiple}", partial(_row_major, multiple), by_rows)
            )
    for words, address, plain in others:
        order = "dense and " + ("row-major" if plain is by_rows else "column-major")
        for padding in (0, 1, np.nan):
            yield f"stored {words}, but read as if {order}", partial(_mislaid, address, plain, padding)
            yield f"stored {order}, but read as if {words}", partial(_mislaid, plain, address, padding)


def _wrong_rows(rows: int, unit: str) -> Iterator[tuple[Kind, str, Reader]]:
    yield "scale_index", f"all come from the first {unit}", _rows(np.zeros_like)
    yield "scale_index", f"all come from the last {unit}", _rows(partial(np.add, rows))
    for step, word in ((1, "next"), (-1, "previous")):
        words = f"come from the {word} {unit}"
        yield "scale_index", words, _rows(partial(np.add, step))
        yield "scale_index", f"{words}, wrapping round", _rows(partial(_wrapped, step, rows))
    for size in (size for size in (1, 2, 4, *_TILES) if size < rows):
        yield "scale_index", f"come from {unit} i xor {size}", _rows(partial(np.bitwise_xor, size))
        yield "scale_index", f"of {unit} i serve {unit} i + {size} too", _rows(partial(np.bitwise_and, ~size))
        if size > 1:
            tile = f"{size} {unit}s"
            first_of_tile = _rows(partial(np.bitwise_and, -size))
            yield "scale_index", f"are shared by {tile}, from the first", first_of_tile
            yield "stale_scale", f"stay those of the first {tile}", _rows(partial(_wrapped, 0, size))
            yield "stale_scale", f"lag by a tile of {tile}", _rows(partial(_lagging, size))


def _wrapped(step: int, count: int, index: Array) -> Array:
    return np.asarray((index + step) % count)


def _lagging(step: int, index: Array) -> Array:
    return np.where(index < step, index, index - step)


def _only(block: int, step: int, k: Array) -> Array:
    return np.where(k == block, k + step, k)


def _wrong_blocks(subject: Multiplying, blocks: int, depth: int) -> Iterator[tuple[Kind, str, Reader]]:
    yield "stale_scale", "lag one block of K behind", _blocks(partial(_lagging, 1))
    yield "stale_scale", "stay those of the first block of K", _blocks(np.zeros_like)
    yield "scale_index", "all come from the last block of K", _blocks(partial(np.add, blocks))
    yield "scale_index", "come from the next block of K", _blocks(partial(np.add, 1))
    for step, word in ((1, "next"), (-1, "previous")):
        words = f"come from the {word} block of K, wrapping round"
        yield "scale_index", words, _blocks(partial(_wrapped, step, blocks))
    yield "scale_index", "run backwards along K", _blocks(partial(np.subtract, blocks - 1))
    yield "scale_index", "of neighbouring blocks of K are swapped", _blocks(partial(np.bitwise_xor, 1))
    yield "scale_index", f"advance only every {2 * depth} of K", _blocks(lambda k: k // 2)
    yield "scale_index", "advance by two blocks of K", _blocks(lambda k: k * 2)
    yield "stale_scale", "are loaded only for every other block of K", _blocks(partial(np.bitwise_and, -2))
    yield "stale_scale", "compound along K", lambda stored, i, k: np.cumprod(stored[i, k], 1, np.float32)
    for stages in range(2, min(blocks, 9)):
        yield "stale_scale", f"lag {stages} blocks of K behind", _blocks(partial(_lagging, stages))
        yield "stale_scale", f"repeat every {stages} blocks of K", _blocks(partial(_wrapped, 0, stages))
    for block in (piece.start // depth for piece in subject.suspects(depth)):
        which, is_tail = f"for block {block} of K", block == blocks - 1 and subject.k % depth
        yield "stale_scale", f"{which} are those of the block before", _blocks(partial(_only, block, -1))
        yield "scale_index", f"{which} are those of the next block", _blocks(partial(_only, block, 1))
        yield "stale_scale", f"{which} are those of block 0", _blocks(partial(_only, block, -block))
        yield "k_tail" if is_tail else "scale_misuse", f"are left out {which}", partial(_unscaled, block)


def _unscaled(block: int, stored: Array, i: Array, k: Array) -> Array:
    return np.where(k == block, np.float32(1), stored[i, k].astype(np.float32))


def _values(sides: str, change: Callable[[Array], Array], r: Replay) -> Replay:
    scales = {f"scale_{side}": r.tensors[f"scale_{side}"] for side in sides}
    return r.put(**{name: change(x.astype(np.float32)).astype(x.dtype) for name, x in scales.items()})


def _tile_columns(width: int, by_number: bool, r: Replay) -> Replay:
    tile = operand_rows("b", r) // width
    rows = tile if by_number else tile * width // r.steps.scaling.b_rows
    return r.put(scale_b=r.whole["scale_b"].take(rows, 0, mode="clip"))


def _crossed(sides: str, r: Replay) -> Replay:
    other = {"a": "scale_b", "b": "scale_a"}
    return gathered(r, {f"scale_{side}": r.whole[other[side]] for side in sides})


def _wrong_axis(side: str, r: Replay) -> Replay:
    """Both scales then belong to the other side."""
    mine, other = ("scale_a", "scale_b") if side == "a" else ("scale_b", "scale_a")
    moved = gathered(r, {other: r.whole[mine]}).tensors[other]
    both = _values(other[-1], partial(r.oracle.mul, moved.astype(np.float32)), r)
    return _values(side, np.ones_like, both)


def _once_more(sides: str, operation: Callable[[Array, Array], Array], r: Replay) -> Replay:
    scales = dict(zip("ab", r.steps.scales_at(r.tensors, 0), strict=True))
    factor = np.prod(np.broadcast_arrays(*(scales[side] for side in sides)), axis=0)
    return r.then(lambda x: operation(x, factor))


def _divided(sides: str, r: Replay) -> Replay:
    return _values(sides, np.ones_like, _once_more(sides, np.divide, r))


def _readers(subject: Multiplying, sides: str, scaling: Granularity) -> Iterator[tuple[Kind, str, Reader]]:
    (rows, blocks), depth = subject.tensors[f"scale_{sides[0]}"].shape, scaling.depth or subject.k
    if subject.steps.kinds and sides == "ab":
        by_rows, advice = partial(_row_major, 1), "set scale_a_layout and scale_b_layout to 128x4"
        words = f"are read in swizzled tiles of 128×4; if they are stored so, {advice}"
        yield "scale_layout", words, partial(_mislaid, by_rows, _tiled, 0)
        words = "are stored in swizzled tiles of 128×4, but read as if dense and row-major"
        yield "scale_layout", words, partial(_mislaid, _tiled, by_rows, 0)
    if min(rows, blocks) > 1:
        for words, reader in islice(_layouts(rows, blocks, depth), 3 if sides == "ab" else None):
            yield "scale_layout", f"are {words}", reader
    if blocks > 1:
        yield from _wrong_blocks(subject, blocks, depth)
    if rows > 1 and sides != "ab":
        unit, share = ("row", scaling.a_rows) if sides == "a" else ("column", scaling.b_rows)
        yield from _wrong_rows(rows, unit if share == 1 else f"{unit} block")


def scale_faults(subject: Multiplying) -> Iterator[Hypothesis]:
    if not (scaling := subject.steps.scaling):
        return
    for whose, sides in _SIDES.items():
        for kind, words, reader in _readers(subject, sides, scaling):
            yield Hypothesis(kind, f"{whose} scales {words}", partial(_read, sides, reader))
        for kind, words, change in VALUE_FAULTS:
            yield Hypothesis(kind, f"{whose} scales {words}", partial(_values, sides, change))
        if subject.steps.scales_total:
            text = f"the result is divided by {whose} scales"
            yield Hypothesis("scale_misuse", text, partial(_divided, sides))
            text = f"{whose} scales are applied once more to the result"
            yield Hypothesis("scale_misuse", text, partial(_once_more, sides, np.multiply))
    for width in (32, 64, 96, 160, 192, 224, 256) if (scaling.b_rows or 1) > 1 else ():
        text = f"each tile of {width} columns takes only the B scale of its first column"
        yield Hypothesis("scale_index", text, partial(_tile_columns, width, False))
        yield Hypothesis(
            "scale_index", f"B's scales advance every {width} columns", partial(_tile_columns, width, True)
        )
    yield Hypothesis("scale_index", "A's and B's scales are exchanged", partial(_crossed, "ab"))
    yield Hypothesis("scale_index", "B's scales are used for A too", partial(_crossed, "a"))
    yield Hypothesis("scale_index", "A's scales are used for B too", partial(_crossed, "b"))
    yield Hypothesis("scale_index", "A's scales are indexed by the column", partial(_wrong_axis, "a"))
    yield Hypothesis("scale_index", "B's scales are indexed by the row", partial(_wrong_axis, "b"))
