"""Floats of every width, and their roundings, in compiled code. `formats` and `arithmetic` define them."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from llvmlite import ir

from zeroulp.simulator.formats import FORMATS, Format
from zeroulp.simulator.ptx.jit.control import stack_room
from zeroulp.simulator.ptx.jit.records import load, store
from zeroulp.simulator.ptx.jit.routines import Routine, widens_halves
from zeroulp.simulator.ptx.jit.values import (
    BUILDER,
    F32,
    F64,
    LANES,
    S32,
    U16,
    U32,
    Number,
    Type,
    Value,
    call_llvm,
    constant,
    intrinsic,
    maximum,
    minimum,
    select,
)

MODES = ("rz", "rn", "rp", "rm")
"""In the order of `llvm.set.rounding`."""
SMALLEST_NORMAL = 2.0**-126
NAN = 0x7FFFFFFF
_F64_NAN, _F64_QUIET = 0xFFF8 << 48, 1 << 51
_ROOM = 8 * LANES


def is_nan(x: Value) -> Value:
    return x != x


def is_negative(x: Value) -> Value:
    """-0 is, and so is a NaN with its sign bit."""
    return x.view(Type("s", x.type.bits)) < 0


def with_sign(magnitude: Value, of: Value) -> Value:
    return intrinsic("copysign", magnitude, of)


def flushed(x: Value, fmt: Format = FORMATS["f32"]) -> Value:
    """A subnormal of the format becomes a zero of its sign."""
    return select(abs(x) < 2.0**fmt.min_exponent, with_sign(constant(0, x.type), x), x)


def with_gpu_nan(x: Value, *operands: Value) -> Value:
    """Float32 has one NaN. Float64 keeps that of the first of these operands which has one, made quiet."""
    if x.type == F32:
        # Tested as an integer, or LLVM drops the selection after a square root, as if all NaNs were one.
        return select(x.code & NAN > 0x7F800000, NAN, x.code).view(F32)
    nan = constant(_F64_NAN, x.code.type)
    for operand in reversed(operands):
        nan = select(is_nan(operand), operand.code | _F64_QUIET, nan)
    return select(is_nan(x), nan, x.code).view(F64)


def saturated(x: Value) -> Value:
    """To [0, 1], with +0 for NaN."""
    return minimum(maximum(x, 0), 1)


def rounded(mode: str, operation: Callable[..., Value], result: Type, *operands: Value) -> Value:
    """One operation of the host's, in a rounding mode. It must be a function that stays the same object."""
    if mode == "rn":
        return operation(*operands)
    room = stack_room(_ROOM * len(operands))
    for number, x in enumerate(operands):
        store(room + _ROOM * number, x.spread())
    _directed(mode, operation, tuple(x.type for x in operands))(room)
    return load(room, result, LANES)


@cache
def _directed(mode: str, operation: Callable[..., Value], types: tuple[Type, ...]) -> Routine:
    """The operation has a routine of its own, so that LLVM cannot move it out of the mode, nor another in."""

    @Routine
    def operate(room: Value) -> None:
        store(room, operation(*(load(room + _ROOM * i, type, LANES) for i, type in enumerate(types))))

    def in_mode(room: Value) -> None:
        call_llvm("llvm.set.rounding", ir.VoidType(), constant(MODES.index(mode), S32).llvm)
        operate(room)
        call_llvm("llvm.set.rounding", ir.VoidType(), constant(MODES.index("rn"), S32).llvm)

    return Routine(in_mode)


def _to_odd(nearest: Value, error: Value) -> Value:
    """An inexact value moves to its odd neighbour, so that a second rounding stays correct."""
    moves = ((error < 0) | (error > 0)) & (nearest.code & 1 == 0)
    moved = select(is_negative(error) == is_negative(nearest), nearest.code + 1, nearest.code - 1)
    return select(moves, moved, nearest.code).view(nearest.type)


def sum_to_odd(x: Value, y: Value) -> Value:
    total = x + y
    from_y = total - x
    return _to_odd(total, (x - (total - from_y)) + (y - from_y))  # Knuth's two-sum: exact


def to_odd_f32(x: Value) -> Value:
    return x if x.type == F32 else _to_odd(nearest := x.to(F32), x - nearest.to(F64))


def widened(codes: Value, fmt: Format) -> Value:
    """The float32 values of a narrower format's codes."""
    codes = codes.to(U32)
    if fmt.exponent_bits == 8:
        return (codes << 23 - fmt.fraction_bits).view(F32)
    if fmt == FORMATS["f16"] and codes.lanes > 1 and widens_halves():
        halves = BUILDER.get().bitcast(codes.to(U16).llvm, ir.VectorType(ir.HalfType(), codes.lanes))
        code = Value(BUILDER.get().fpext(halves, F32.in_llvm(codes.lanes)), F32).code
        return select(code & NAN > 0x7F800000, code | NAN, code).view(F32)
    magnitude = codes & fmt.sign_bit - 1
    normal = (magnitude << 23 - fmt.fraction_bits) + (127 - fmt.bias << 23)
    subnormal = magnitude.view(S32).to(F32) * 2.0 ** (fmt.min_exponent - fmt.fraction_bits)
    finite = select(magnitude >> fmt.fraction_bits == 0, subnormal.code, normal)
    special = select(magnitude == (fmt.infinity_code or 0), constant(0x7F800000, U32), NAN)
    return (select(magnitude > fmt.largest_code, special, finite) | codes >> fmt.width_bits - 1 << 31).view(
        F32
    )


def narrowed(x: Value, fmt: Format, mode: str = "rn", *, saturate: bool = False) -> Value:
    """The codes of float32 values in a narrower format. The mode may also be `rna`: ties away from zero."""
    magnitude, negative = x.code & NAN, is_negative(x)
    field, least_field = maximum(magnitude >> 23, 1), fmt.min_exponent + 127
    significand = magnitude - (field - 1 << 23)
    shift = minimum(23 - fmt.fraction_bits + least_field - minimum(field, least_field), 25)
    below = (1 << shift) - 1
    by_mode: dict[str, tuple[Number, Number]] = {
        "rn": ((below >> 1) + (significand >> shift & 1), True),
        "rna": ((below >> 1) + 1, True),
        "rz": (0, False),
        "rp": (select(negative, 0, below), ~negative),
        "rm": (select(negative, below, 0), negative),
    }
    nudge, goes_to_infinity = by_mode[mode]
    code = (maximum(field, least_field) - least_field << fmt.fraction_bits) + (significand + nudge >> shift)
    limit = constant(fmt.largest_code, U32)
    if not saturate:
        limit += ((magnitude == 0x7F800000) | goes_to_infinity).to(U32)
    signed = minimum(code, limit) | x.code >> 31 << fmt.width_bits - 1
    return select(is_nan(x), fmt.nan_code or 0, signed)


class FloatType(NamedTuple):
    """One of PTX's. The 16-bit ones are worked on as float32, and a packed pair as twice the lanes."""

    held: Type
    half: Format | None = None

    @classmethod
    def named(cls, name: str) -> "FloatType":
        if name in ("f32", "f64"):
            return cls(F32 if name == "f32" else F64)
        return cls(U32 if name.endswith("x2") else U16, FORMATS[name.removesuffix("x2")])

    def values(self, held: Value, *, ftz: bool = False) -> Value:
        x = widened(held.view(U16), self.half) if self.half else held
        return self.flushed(x) if ftz else x

    def flushed(self, x: Value) -> Value:
        return flushed(x, self.half or FORMATS["f32"]) if x.type == F32 else x

    def holding(self, x: Value, *operands: Value) -> Value:
        """Rounded to nearest, and with the GPU's NaN for these operands."""
        return narrowed(x, self.half).to(U16).view(self.held) if self.half else with_gpu_nan(x, *operands)
