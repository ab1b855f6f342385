"""A matrix kernel that multiplies the wrong values: of another place, another format, or too few."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from zeroulp.conformance.diagnosis.moves import swap_bits
from zeroulp.conformance.diagnosis.replay import Change, Hypothesis, Replay
from zeroulp.conformance.diagnosis.stores import flushed, other_flavours, round_by, with_gain
from zeroulp.conformance.families.matmul.subject import Product, b_rows, by_block, gathered
from zeroulp.simulator.formats import BF16, FORMATS, Array, bits, get_format, round_to, type_name
from zeroulp.simulator.models.matmul.sglang_gemm_int8 import exact_sums
from zeroulp.simulator.models.matrices import SCALE_BLOCK

_SIDES = {"A": "a", "B": "b", "both A and B": "ab"}
_DEPTHS = (16, 32, 64, 128, 256)


def _each(sides: str, change: Callable[[Array], Array], r: Replay) -> Replay:
    return r.put(**{side: change(r.tensors[side]) for side in sides})


def _own_rows(side: str, r: Replay) -> Array:
    return r.rows if side == "a" else b_rows(r)


def without(piece: range | Array, r: Replay) -> Replay:
    """Zeros take no part in a step."""
    kept = ~np.isin(np.arange(r.tensors["a"].shape[1]), piece)
    return _each("ab", lambda x: (bits(x) * kept).view(x.dtype), r)


def along_k(order: Array, r: Replay) -> Replay:
    """With these values of K, which must keep blocks of scales whole."""
    blocks = order[::SCALE_BLOCK] // SCALE_BLOCK
    scales = {name: r.tensors[name][:, blocks] for name in ("scale_a", "scale_b") if by_block(r)}
    return _each("ab", lambda x: x.take(order, 1), r).put(**scales)


def _twice(piece: range, r: Replay) -> Replay:
    k, width = r.tensors["a"].shape[1], SCALE_BLOCK if by_block(r) else 1
    padded = _each("ab", lambda x: np.pad(bits(x), ((0, 0), (0, -k % width))).view(x.dtype), r)
    end = piece.stop + -piece.stop % width
    return along_k(np.r_[:end, piece.start : k + -k % width], padded)


def _reads_on(depth: int, r: Replay) -> Replay:
    """Past the end of a row come the next one's values, and past the last row zeros."""
    longer = {}
    for side in "ab":
        whole, k = bits(r.whole[side]), r.whole[side].shape[1]
        row, column = np.divmod(_own_rows(side, r)[:, None] * k + np.arange(k + -k % depth), k)
        longer[side] = (whole[row % len(whole), column] * (row < len(whole))).view(r.whole[side].dtype)
    return r.put(**longer)


def _span(piece: range) -> str:
    return f"K from {piece.start} to {piece.stop - 1}" if len(piece) > 1 else f"k = {piece.start}"


def k_faults(subject: Product) -> Iterator[Hypothesis]:
    k, blocks = subject.k, subject.params.get("scaling") in ("block", "row_block")
    for tail in dict.fromkeys(k % depth for depth in (2, 4, 8, *_DEPTHS, 512) if 0 < k % depth < k):
        yield Hypothesis("k_tail", f"the last {tail} of K are dropped", partial(without, range(k - tail, k)))
    for depth in (1, 8, *_DEPTHS):
        for piece in subject.suspects(depth):
            yield Hypothesis("k_tail", f"{_span(piece)} is dropped", partial(without, piece))
            if depth == SCALE_BLOCK or (depth >= 16 and not blocks):
                yield Hypothesis("k_tail", f"{_span(piece)} is added twice", partial(_twice, piece))
    for depth, step in ((128, 32), (128, 16), (64, 32), (64, 16), (32, 16), (256, 32)):
        for word, first in (("last", depth - step), ("first", 0)):
            skipped = np.flatnonzero((np.arange(k) - first) % depth < step)
            yield Hypothesis(
                "k_tail", f"the {word} {step} of every {depth} of K are dropped", partial(without, skipped)
            )
    for depth in _DEPTHS:
        if k > depth:
            yield Hypothesis(
                "k_tail", f"only the first {depth} of K are added", partial(without, range(depth, k))
            )
            text = f"only the last {(k - 1) % depth + 1} of K count, as if each step overwrote the sum"
            yield Hypothesis("k_tail", text, partial(without, range((k - 1) // depth * depth)))
        if k % depth and depth <= SCALE_BLOCK:
            text = f"the last {depth}-deep tile of K is not masked, and reads on into the next row"
            yield Hypothesis("padding_leak", text, partial(_reads_on, depth))
    for piece in subject.suspects(SCALE_BLOCK) + subject.suspects(64) * (not blocks):
        for lag in (lag for lag in range(1, 7) if piece.start >= lag * len(piece)):
            for name, sides in _SIDES.items():
                text = (
                    f"the values of {name} for {_span(piece)} are stale: those from {lag * len(piece)} before"
                )
                source = np.arange(k) - lag * len(piece) * np.isin(np.arange(k), piece)
                yield Hypothesis(
                    "race", text, partial(_each, sides, partial(np.take, indices=source, axis=1))
                )


def _scrambled(side: str, source: Callable[[Array, Array], Array], r: Replay) -> Replay:
    x = r.tensors[side]
    k = np.broadcast_to(source(_own_rows(side, r)[:, None], np.arange(x.shape[1])), x.shape)
    return r.put(
        **{side: (np.take_along_axis(bits(x), k % x.shape[1], 1) * (k >= 0) * (k < x.shape[1])).view(x.dtype)}
    )


def _k_orders(itemsize: int) -> Iterator[tuple[str, Callable[[Array, Array], Array]]]:
    def xor(mask: int, _: Array, k: Array) -> Array:
        return k ^ mask

    def swizzle(width: int, row: Array, k: Array) -> Array:
        return np.asarray(k ^ row % 8 * width // 128 * (16 // itemsize))

    for mask in (1, 2, 3, 4, 7, 8, 15, 16, 32, 64):
        yield f"is read at k xor {mask}", partial(xor, mask)
    for low, high in combinations(range(6), 2):
        yield (
            f"is read with bits {low} and {high} of k swapped",
            partial(lambda p, q, _, k: swap_bits(k, p, q), low, high),
        )
    for step in (1, -1):
        yield f"is read at k {step:+}", partial(lambda by, _, k: k + by, step)
    for width in (32, 64, 128):
        yield (
            f"is written and read with different swizzles, one of {width} bytes and one off",
            partial(swizzle, width),
        )


def _transposed(side: str, written: bool, r: Replay) -> Replay:
    whole, rows = r.whole[side], _own_rows(side, r)[:, None]
    (height, k), column = whole.shape, np.arange(whole.shape[1])
    at = np.divmod(rows * k + column, height)[::-1] if written else np.divmod(column * height + rows, k)
    return r.put(**{side: whole[at]})


def _other_rows(side: str, mask: int, r: Replay) -> Replay:
    return r.put(**{side: r.whole[side][np.minimum(_own_rows(side, r) ^ mask, len(r.whole[side]) - 1)]})


def _other_group(names: tuple[str, ...], step: int | None, r: Replay) -> Replay:
    other = r.parts[0 if step is None else min(max(r.index + step, 0), len(r.parts) - 1)].tensors
    return gathered(r, {name: other[name] for name in names if name in other})


def order_faults(subject: Product) -> Iterator[Hypothesis]:
    for side in "ab":
        name = side.upper()
        yield Hypothesis(
            "permutation",
            f"{name} is read transposed (row-major as column-major)",
            partial(_transposed, side, False),
        )
        if len(subject.tensors[side]) != subject.k:
            yield Hypothesis(
                "permutation",
                f"{name} is read transposed (column-major as row-major)",
                partial(_transposed, side, True),
            )
        for words, source in _k_orders(subject.tensors[side].itemsize):
            yield Hypothesis("permutation", f"{name} {words}", partial(_scrambled, side, source))
        for mask in (1, 2, 4, 8, 16, 32, 64) if "scale_a" in subject.tensors else ():
            text = f"row i of {name} is read from row i xor {mask}, but keeps its own scale"
            yield Hypothesis("permutation", text, partial(_other_rows, side, mask))
    if subject.unindexed is not None:
        stored = subject.unindexed
        yield Hypothesis(
            "permutation",
            "the indices are ignored",
            lambda r: r.put(a=stored[r.rows.clip(0, len(stored) - 1)]),
        )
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


def _as_fnuz(sides: str, r: Replay) -> Replay:
    """Its codes are worth half, and that of −0 is NaN."""
    return with_gain(
        0.5 ** len(sides), _each(sides, lambda x: np.where(bits(x) == 0x80, 0x7F, bits(x)).view(x.dtype), r)
    )


def _integer_sums(change: Callable[[Array, Array], Array]) -> Change:
    return lambda r: replace(r, compute=lambda r: change(r.tensors["a"], r.tensors["b"]))


def _unsigned(sides: str, a: Array, b: Array) -> Array:
    x, y = (bits(v) if side in sides else v for side, v in (("a", a), ("b", b)))
    return np.asarray((x.astype(np.float64) @ y.T.astype(np.float64)).astype(np.int64).astype(np.int32))


def _in_float32(depth: int, a: Array, b: Array) -> Array:
    total = np.zeros((len(a), len(b)), np.float32)
    for k in range(0, a.shape[1], depth):
        total += exact_sums(a[:, k : k + depth], b[:, k : k + depth]).astype(np.float32)
    return total


def _sums_then(change: Callable[[Array], Array]) -> Change:
    return _integer_sums(lambda a, b: change(exact_sums(a, b)))


def _wrapped(width: int, x: Array) -> Array:
    return x << 32 - width >> 32 - width


def _cut_to_float32(x: Array) -> Array:
    nearest = x.astype(np.float32)
    return np.asarray((bits(nearest) - (np.abs(nearest, dtype=np.float64) > np.abs(x))).view(np.float32))


def _integer_faults() -> Iterator[Hypothesis]:
    for name, sides in _SIDES.items():
        yield Hypothesis(
            "integer_width",
            f"the codes of {name} are read as unsigned",
            _integer_sums(partial(_unsigned, sides)),
        )
        offset = partial(_each, sides, partial(np.bitwise_xor, np.int8(-128)))
        yield Hypothesis("nibble_or_zero", f"the codes of {name} are offset by 128", offset)
        yield Hypothesis(
            "integer_width",
            f"−128 is read as −127 in {name}",
            partial(_each, sides, partial(np.maximum, np.int8(-127))),
        )
    for width in (8, 16, 24):
        limit = 1 << width - 1
        yield Hypothesis(
            "integer_width", f"the sums wrap at {width} bits", _sums_then(partial(_wrapped, width))
        )
        yield Hypothesis(
            "integer_width",
            f"the sums saturate at {width} bits",
            _sums_then(partial(np.clip, min=-limit, max=limit - 1)),
        )
    yield Hypothesis("integer_width", "the sums are converted as unsigned", _sums_then(bits))
    yield Hypothesis("rounding", "the sums are truncated on the way to float32", _sums_then(_cut_to_float32))
    for depth in (1, 4, *_DEPTHS):
        text = f"the sum is kept in float32, {depth} of K at a time, and drifts past 2^24"
        yield Hypothesis("integer_width", text, _integer_sums(partial(_in_float32, depth)))


def format_faults(subject: Product) -> Iterator[Hypothesis]:
    if subject.family == "int8":
        yield from (h for h in _integer_faults() if "drifts" not in h.text or subject.k >= 1024)
        return
    for name, sides in _SIDES.items():
        own = type_name(subject.tensors[sides[0]])
        for other in other_flavours(own):
            text = f"the codes of {name} are read as {other}, not as {own}"
            if not other.endswith("fnuz"):
                yield Hypothesis(
                    "flavour",
                    text,
                    partial(_each, sides, partial(np.ndarray.view, dtype=FORMATS[other].dtype)),
                )
            elif other == f"{own}fnuz" and sides != "b":
                text = text.replace("of A are", "of one operand are")
                yield Hypothesis("flavour", text, partial(with_gain, 0.5 ** len(sides)))
                yield Hypothesis(
                    "flavour",
                    text.replace(f"{other}, not as {own}", f"{own}, though made as {other}"),
                    partial(with_gain, 2.0 ** len(sides)),
                )
            if other == f"{own}fnuz":
                yield Hypothesis(
                    "flavour",
                    f"the codes of {name} are read as {other}, where −0 is NaN",
                    partial(_as_fnuz, sides),
                )
        yield Hypothesis(
            "range_ends",
            f"subnormal values of {name} are flushed to zero",
            partial(_each, sides, lambda x: flushed(x, get_format(x.dtype))),
        )
    if type_name(subject.tensors["a"]) == "f16":
        yield Hypothesis(
            "double_rounding",
            "A and B are rounded to bf16 first",
            partial(_each, "ab", partial(round_to, fmt=BF16)),
        )
        yield Hypothesis(
            "double_rounding",
            "A and B are truncated to bf16 first",
            partial(_each, "ab", partial(round_by, "truncated toward zero", fmt=BF16)),
        )
