"""The special functions and divisions by name: PTX's, without `.f32`, or CUDA's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from zeroulp.simulator.arithmetic.half import ex2_16, tanh16
from zeroulp.simulator.arithmetic.logarithms import lg2, logf
from zeroulp.simulator.arithmetic.special_functions import (
    div_approx,
    div_full,
    ex2,
    exp2f,
    expf,
    rcp,
    rsqrt,
    sqrt,
)
from zeroulp.simulator.arithmetic.trigonometry import cos, sin, tanh
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import BF16, F16, F32, Array, Format

Op = Literal[
    "ex2.approx.ftz",
    "rcp.approx.ftz",
    "exp2f",
    "expf",
    "lg2.approx.ftz",
    "logf",
    "ex2.approx",
    "rcp.approx",
    "lg2.approx",
    "sqrt.approx.ftz",
    "sqrt.approx",
    "rsqrt.approx.ftz",
    "rsqrt.approx",
    "sin.approx.ftz",
    "sin.approx",
    "cos.approx.ftz",
    "cos.approx",
    "tanh.approx",
    "div.approx.ftz",
    "div.approx",
    "div.full.ftz",
    "div.full",
    "ex2.approx.f16",
    "ex2.approx.ftz.bf16",
    "tanh.approx.f16",
    "tanh.approx.bf16",
]


@dataclass(frozen=True)
class Operation:
    definition: Callable[..., Array]
    float64: Callable[..., Array]
    """The function that it approximates."""
    fmt: Format = F32
    """Of its operands and its result."""
    takes_divisor: bool = False


def _reciprocal_root(x: Array) -> Array:
    return np.asarray(1 / np.sqrt(x))


OPERATIONS: dict[Op, Operation] = {
    "ex2.approx.ftz": Operation(ex2, np.exp2),
    "rcp.approx.ftz": Operation(rcp, np.reciprocal),
    "exp2f": Operation(exp2f, np.exp2),
    "expf": Operation(expf, np.exp),
    "lg2.approx.ftz": Operation(lg2, np.log2),
    "logf": Operation(logf, np.log),
    "ex2.approx": Operation(partial(ex2, ftz=False), np.exp2),
    "rcp.approx": Operation(partial(rcp, ftz=False), np.reciprocal),
    "lg2.approx": Operation(partial(lg2, ftz=False), np.log2),
    "sqrt.approx.ftz": Operation(sqrt, np.sqrt),
    "sqrt.approx": Operation(partial(sqrt, ftz=False), np.sqrt),
    "rsqrt.approx.ftz": Operation(rsqrt, _reciprocal_root),
    "rsqrt.approx": Operation(partial(rsqrt, ftz=False), _reciprocal_root),
    "sin.approx.ftz": Operation(sin, np.sin),
    "sin.approx": Operation(sin, np.sin),
    "cos.approx.ftz": Operation(cos, np.cos),
    "cos.approx": Operation(cos, np.cos),
    "tanh.approx": Operation(tanh, np.tanh),
    "div.approx.ftz": Operation(partial(div_approx, ftz=True), np.divide, takes_divisor=True),
    "div.approx": Operation(div_approx, np.divide, takes_divisor=True),
    "div.full.ftz": Operation(partial(div_full, ftz=True), np.divide, takes_divisor=True),
    "div.full": Operation(div_full, np.divide, takes_divisor=True),
    "ex2.approx.f16": Operation(partial(ex2_16, fmt=F16), np.exp2, F16),
    "ex2.approx.ftz.bf16": Operation(partial(ex2_16, fmt=BF16), np.exp2, BF16),
    "tanh.approx.f16": Operation(partial(tanh16, fmt=F16), np.tanh, F16),
    "tanh.approx.bf16": Operation(partial(tanh16, fmt=BF16), np.tanh, BF16),
}


def get_operation(op: Op, has_divisor: bool) -> Operation:
    """Refuses an unknown name, and a divisor that is missing or would go unread."""
    if op not in OPERATIONS:
        raise InputError(f"unknown special function {op!r:.60}; use one of {', '.join(OPERATIONS)}")
    if OPERATIONS[op].takes_divisor and not has_divisor:
        raise InputError(f"{op} needs a divisor beside x; pass one")
    if has_divisor and not OPERATIONS[op].takes_divisor:
        raise InputError(f"{op} takes no divisor; leave it out, or choose a division")
    return OPERATIONS[op]


def evaluate(op: Op, x: ArrayLike, divisor: ArrayLike | None = None) -> Array:
    definition = get_operation(op, divisor is not None).definition
    return definition(x) if divisor is None else definition(x, divisor)
