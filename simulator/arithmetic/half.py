"""Arithmetic in f16 and bf16."""

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.arithmetic.float32 import NAN, sum_to_odd
from zeroulp.simulator.arithmetic.sfu_tables import table
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import BF16, F16, Array, Format, bits, get_format, round_to, widen


def fma16(a: ArrayLike, b: ArrayLike, c: ArrayLike, fmt: Format) -> Array:
    """`fma.rn.f16` or `fma.rn.bf16`: a·b + c rounded once to the format. Subnormals are kept.

    The values travel as float32, which holds them exactly.
    """
    with np.errstate(all="ignore"):
        x, y, z = (np.asarray(v, np.float32).astype(np.float64) for v in (a, b, c))
        result = round_to(sum_to_odd(x * y, z), fmt).astype(np.float32)
    return np.where(np.isnan(result), NAN, result)


def ex2_16(x: ArrayLike, fmt: Format | str) -> Array:
    """`ex2.approx.f16` or `ex2.approx.ftz.bf16`, or each half of an x2 form. The result has that type."""
    return _looked_up("ex2", x, get_format(fmt))


def tanh16(x: ArrayLike, fmt: Format | str) -> Array:
    """`tanh.approx.f16` or `tanh.approx.bf16`, or each half of an x2 form. The result has that type."""
    return _looked_up("tanh", x, get_format(fmt))


@in_default_mode
def _looked_up(function: str, x: ArrayLike, fmt: Format) -> Array:
    """The table holds an H100's result for every input. NaN gives 0x7fff."""
    if fmt not in (F16, BF16):
        raise InputError(f"the 16-bit {function} is for f16 or bf16, not for {fmt.name}")
    held = round_to(x, fmt)
    if not np.array_equal(widen(held), widen(x), equal_nan=True):
        raise InputError(f"x holds values that {fmt.name} cannot; round it first, as the kernel does")
    return np.asarray(table(f"{function}_{fmt.name}")[bits(held)]).view(fmt.dtype)
