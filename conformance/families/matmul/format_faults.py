"""A matrix kernel that reads its operands in another format, or adds whole numbers in too few bits."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay
from zeroulp.conformance.diagnosis.stores import flushed, other_flavours, round_by, with_gain
from zeroulp.conformance.families.matmul.operand_faults import DEPTHS, SIDES, changed
from zeroulp.conformance.families.matmul.subject import Multiplying
from zeroulp.simulator.formats import BF16, FORMATS, Array, bits, get_format, round_to, type_name

_LEAST_K_PAST_2_24 = 1024


def _summed(change: Callable[[Array], Array], r: Replay) -> Replay:
    return replace(r, compute=lambda now: change(np.asarray(r.compute(now))))


def _as_unsigned(sides: str, r: Replay) -> Replay:
    def compute(now: Replay) -> Array:
        x, y = (bits(now.tensors[side]) if side in sides else now.tensors[side] for side in "ab")
        return np.asarray((x.astype(np.float64) @ y.T.astype(np.float64)).astype(np.int64).astype(np.int32))

    return replace(r, compute=compute)


def _wrapped(width: int, sums: Array) -> Array:
    return sums.astype(np.int32) << 32 - width >> 32 - width


def _cut_to_float32(sums: Array) -> Array:
    nearest = sums.astype(np.float32)
    return np.asarray((bits(nearest) - (np.abs(nearest, dtype=np.float64) > np.abs(sums))).view(np.float32))


def _integer_faults(k: int) -> Iterator[Hypothesis]:
    for name, sides in SIDES.items():
        text = f"the codes of {name} are read as unsigned"
        yield Hypothesis("integer_width", text, partial(_as_unsigned, sides))
        offset = partial(changed, sides, partial(np.bitwise_xor, np.int8(-128)))
        yield Hypothesis("nibble_or_zero", f"the codes of {name} are offset by 128", offset)
        symmetric = partial(changed, sides, partial(np.maximum, np.int8(-127)))
        yield Hypothesis("integer_width", f"−128 is read as −127 in {name}", symmetric)
    for width in (8, 16, 24):
        clipped = partial(np.clip, min=-(1 << width - 1), max=(1 << width - 1) - 1)
        for verb, change in (("wrap", partial(_wrapped, width)), ("saturate", clipped)):
            yield Hypothesis("integer_width", f"the sums {verb} at {width} bits", partial(_summed, change))
    yield Hypothesis("integer_width", "the sums are converted as unsigned", partial(_summed, bits))
    text = "the sums are truncated on the way to float32"
    yield Hypothesis("rounding", text, partial(_summed, _cut_to_float32))
    for depth in (1, 4, *DEPTHS) if k >= _LEAST_K_PAST_2_24 else ():
        text = f"the sum is kept in float32, {depth} of K at a time, and drifts past 2^24"
        yield Hypothesis("integer_width", text, partial(_in_float32, depth))


def _in_float32(depth: int, r: Replay) -> Replay:
    def compute(now: Replay) -> Array:
        a, b = (now.tensors[side].astype(np.float64) for side in "ab")
        total = np.zeros((len(a), len(b)), np.float32)
        for k in range(0, a.shape[1], depth):
            total += (a[:, k : k + depth] @ b[:, k : k + depth].T).astype(np.float32)
        return total

    return replace(r, compute=compute)


def _as_fnuz(sides: str, r: Replay) -> Replay:
    """Its codes are worth half, and that of −0 is NaN."""
    with_nan = changed(sides, lambda x: np.where(bits(x) == 0x80, 0x7F, bits(x)).view(x.dtype), r)
    return with_gain(0.5 ** len(sides), with_nan)


def _flavour_faults(name: str, sides: str, own: str) -> Iterator[Hypothesis]:
    for other in other_flavours(own):
        if not other.endswith("fnuz"):
            viewed = partial(changed, sides, partial(np.ndarray.view, dtype=FORMATS[other].dtype))
            yield Hypothesis("flavour", f"the codes of {name} are read as {other}, not as {own}", viewed)
    if (fnuz := f"{own}fnuz") not in FORMATS:
        return
    if sides != "b":  # a factor of two does not show whose it is
        codes = f"the codes of {name if sides == 'ab' else 'one operand'} are read as"
        yield Hypothesis("flavour", f"{codes} {fnuz}, not as {own}", partial(with_gain, 0.5 ** len(sides)))
        text = f"{codes} {own}, though made as {fnuz}"
        yield Hypothesis("flavour", text, partial(with_gain, 2.0 ** len(sides)))
    text = f"the codes of {name} are read as {fnuz}, where −0 is NaN"
    yield Hypothesis("flavour", text, partial(_as_fnuz, sides))


def _flushed(x: Array) -> Array:
    return flushed(x, get_format(x.dtype))


def format_faults(subject: Multiplying) -> Iterator[Hypothesis]:
    if subject.core is None:
        yield from _integer_faults(subject.k)
        return
    for name, sides in SIDES.items():
        yield from _flavour_faults(name, sides, type_name(subject.tensors[sides[0]]))
        text = f"subnormal values of {name} are flushed to zero"
        yield Hypothesis("range_ends", text, partial(changed, sides, _flushed))
    if type_name(subject.tensors["a"]) == "f16":
        for verb, rounding in (
            ("rounded", round_to),
            ("truncated", partial(round_by, "truncated toward zero")),
        ):
            narrowed = partial(changed, "ab", partial(rounding, fmt=BF16))
            yield Hypothesis("double_rounding", f"A and B are {verb} to bf16 first", narrowed)
