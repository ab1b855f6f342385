"""A matrix kernel that multiplies the wrong values: of another place, or too few."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

import numpy as np

from zeroulp.conformance.diagnosis.moves import swap_bits
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay
from zeroulp.conformance.families.matmul.overruns import past_row_ends
from zeroulp.conformance.families.matmul.subject import Multiplying, gathered, operand_rows
from zeroulp.simulator.formats import Array, bits, find_format
from zeroulp.simulator.matrices import SCALE_BLOCK

SIDES = {"A": "a", "B": "b", "both A and B": "ab"}
DEPTHS = (16, 32, 64, 128, 256)


def changed(sides: str, change: Callable[[Array], Array], r: Replay) -> Replay:
    """With a change to `a`, `b` or both."""
    return r.put(**{side: change(r.tensors[side]) for side in sides})


def without(piece: range | Array, r: Replay) -> Replay:
    """Zeros take no part in a step."""
    kept = ~np.isin(np.arange(r.tensors["a"].shape[1]), piece)
    return changed("ab", lambda x: (bits(x) * kept).view(x.dtype), r)


def along_k(order: Array, r: Replay) -> Replay:
    """With these values of K, which must keep blocks of scales whole."""
    if depth := r.steps.scale_depth:
        r = r.put(**{name: r.tensors[name][:, order[::depth] // depth] for name in ("scale_a", "scale_b")})
    return changed("ab", partial(np.take, indices=order, axis=1), r)


def _twice(piece: range, r: Replay) -> Replay:
    k, width = r.tensors["a"].shape[1], r.steps.scale_depth or 1
    padded = changed("ab", lambda x: np.pad(bits(x), ((0, 0), (0, -k % width))).view(x.dtype), r)
    end = piece.stop + -piece.stop % width
    return along_k(np.r_[:end, piece.start : k + -k % width], padded)


def _reads_on(depth: int, r: Replay) -> Replay:
    longer = {}
    for side in "ab":
        whole, rows = r.whole[side], operand_rows(side, r)
        more = past_row_ends(whole, rows, -whole.shape[1] % depth)
        longer[side] = np.hstack([bits(whole)[rows], bits(more)]).view(whole.dtype)
    return r.put(**longer)


def _span(piece: range) -> str:
    return f"K from {piece.start} to {piece.stop - 1}" if len(piece) > 1 else f"k = {piece.start}"


def k_faults(subject: Multiplying) -> Iterator[Hypothesis]:
    k, block = subject.k, subject.steps.scale_depth
    for tail in dict.fromkeys(k % depth for depth in (2, 4, 8, *DEPTHS, 512) if 0 < k % depth < k):
        yield Hypothesis("k_tail", f"the last {tail} of K are dropped", partial(without, range(k - tail, k)))
    for depth in (1, 8, *DEPTHS):
        for piece in subject.suspects(depth):
            yield Hypothesis("k_tail", f"{_span(piece)} is dropped", partial(without, piece))
            if depth % (block or 16) == 0:
                yield Hypothesis("k_tail", f"{_span(piece)} is added twice", partial(_twice, piece))
    for depth, step in ((128, 32), (128, 16), (64, 32), (64, 16), (32, 16), (256, 32)):
        for word, first in (("last", depth - step), ("first", 0)):
            skipped = np.flatnonzero((np.arange(k) - first) % depth < step)
            yield Hypothesis(
                "k_tail", f"the {word} {step} of every {depth} of K are dropped", partial(without, skipped)
            )
    for depth in DEPTHS:
        if k > depth:
            yield Hypothesis(
                "k_tail", f"only the first {depth} of K are added", partial(without, range(depth, k))
            )
            text = f"only the last {(k - 1) % depth + 1} of K count, as if each step overwrote the sum"
            yield Hypothesis("k_tail", text, partial(without, range((k - 1) // depth * depth)))
        if k % depth and depth <= (block or SCALE_BLOCK):
            text = f"the last {depth}-deep tile of K is not masked, and reads on into the next row"
            yield Hypothesis("padding_leak", text, partial(_reads_on, depth))
    for piece in (
        piece for depth in (128, 64) if depth % (block or 1) == 0 for piece in subject.suspects(depth)
    ):
        for lag in (lag for lag in range(1, 7) if piece.start >= lag * len(piece)):
            for name, sides in SIDES.items():
                text = (
                    f"the values of {name} for {_span(piece)} are stale: those from {lag * len(piece)} before"
                )
                source = np.arange(k) - lag * len(piece) * np.isin(np.arange(k), piece)
                yield Hypothesis(
                    "race", text, partial(changed, sides, partial(np.take, indices=source, axis=1))
                )


def _scrambled(side: str, source: Callable[[Array, Array], Array], r: Replay) -> Replay:
    x = r.tensors[side]
    k = np.broadcast_to(source(operand_rows(side, r)[:, None], np.arange(x.shape[1])), x.shape)
    return r.put(
        **{side: (np.take_along_axis(bits(x), k % x.shape[1], 1) * (k >= 0) * (k < x.shape[1])).view(x.dtype)}
    )


def _k_orders(width_bits: int) -> Iterator[tuple[str, Callable[[Array, Array], Array]]]:
    """Each gives the k that is read, from the row and the right k."""

    def xor(mask: int, _: Array, k: Array) -> Array:
        return k ^ mask

    def swapped(low: int, high: int, _: Array, k: Array) -> Array:
        return swap_bits(k, low, high)

    def shifted(step: int, _: Array, k: Array) -> Array:
        return k + step

    def swizzle(width: int, row: Array, k: Array) -> Array:
        return np.asarray(k ^ row % 8 * width // 128 * (128 // width_bits))

    if width_bits == 4:
        yield "has the two nibbles of each byte swapped", partial(xor, 1)
    for mask in (1, 2, 3, 4, 7, 8, 15, 16, 32, 64):
        yield f"is read at k xor {mask}", partial(xor, mask)
    for low, high in combinations(range(6), 2):
        yield f"is read with bits {low} and {high} of k swapped", partial(swapped, low, high)
    for step in (1, -1):
        yield f"is read at k {step:+}", partial(shifted, step)
    for width in (32, 64, 128):
        text = f"is written and read with different swizzles, one of {width} bytes and one off"
        yield text, partial(swizzle, width)


def _transposed(side: str, written: bool, r: Replay) -> Replay:
    whole, rows = r.whole[side], operand_rows(side, r)[:, None]
    (height, k), column = whole.shape, np.arange(whole.shape[1])
    at = np.divmod(rows * k + column, height)[::-1] if written else np.divmod(column * height + rows, k)
    return r.put(**{side: whole[at]})


def _other_rows(side: str, mask: int, r: Replay) -> Replay:
    return r.put(**{side: r.whole[side][np.minimum(operand_rows(side, r) ^ mask, len(r.whole[side]) - 1)]})


def _other_group(names: tuple[str, ...], step: int | None, r: Replay) -> Replay:
    other = r.parts[0 if step is None else min(max(r.index + step, 0), len(r.parts) - 1)].tensors
    return gathered(r, {name: other[name] for name in names if name in other})


def _unindexed(stored: Array, r: Replay) -> Replay:
    return r.put(a=stored.take(r.rows, 0, mode="clip"))


def order_faults(subject: Multiplying) -> Iterator[Hypothesis]:
    for side in "ab":
        name = side.upper()
        text = f"{name} is read transposed (row-major as column-major)"
        yield Hypothesis("permutation", text, partial(_transposed, side, False))
        if len(subject.tensors[side]) != subject.k:
            text = f"{name} is read transposed (column-major as row-major)"
            yield Hypothesis("permutation", text, partial(_transposed, side, True))
        fmt = find_format(subject.tensors[side].dtype)
        width_bits = fmt.width_bits if fmt and fmt.width_bits != 6 else 8  # 16 codes of FP6 take 16 bytes
        for words, source in _k_orders(width_bits):
            yield Hypothesis("permutation", f"{name} {words}", partial(_scrambled, side, source))
        for mask in (1, 2, 4, 8, 16, 32, 64) if "scale_a" in subject.tensors else ():
            text = f"row i of {name} is read from row i xor {mask}, but keeps its own scale"
            yield Hypothesis("permutation", text, partial(_other_rows, side, mask))
    if subject.unindexed is not None:
        yield Hypothesis("permutation", "the indices are ignored", partial(_unindexed, subject.unindexed))
    for step, which in ((None, "first"), (-1, "previous"), (1, "next")) if len(subject.parts) > 1 else ():
        for words, names in (
            ("B's scales", ("scale_b",)),
            ("B", ("b",)),
            ("B and its scales", ("b", "scale_b")),
            ("A's scales", ("scale_a",)),
            ("bias", ("bias",)),
        ):
            text = f"each group or batch takes the {which} one's {words}"
            yield Hypothesis(
                "scale_index" if "b" not in names else "permutation", text, partial(_other_group, names, step)
            )
