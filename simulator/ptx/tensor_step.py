"""The tensor core's step on 16 rows, in the layout of its accumulators. `arithmetic.tensor_core` defines it.

Lane l of an accumulator holds row l // 4, or that plus 8, and one of the columns 2·(l % 4) and the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.formats import F16, FORMATS, Format
from zeroulp.simulator.ptx.jit.control import Variable, span, when
from zeroulp.simulator.ptx.jit.records import Pointer, load, on_stack, store
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import (
    F32,
    F64,
    LANES,
    S32,
    S64,
    U32,
    Type,
    Value,
    by_lane,
    clip,
    constant,
    intrinsic,
    mask_of,
    maximum,
    minimum,
    select,
)
from zeroulp.simulator.ptx.rounding import narrowed, widened, with_gpu_nan
from zeroulp.simulator.ptx.state import SLOT_BYTES, Operands

ELEMENT_BITS = {"f16": 16, "bf16": 16, "tf32": 32, "e4m3": 8, "e5m2": 8, "s8": 8, "u8": 8}
COLUMNS = [8 * (place // 8) + 2 * (place % 4) + place % 8 // 4 for place in range(LANES)]
"""The column at each place of a row of `Operands.b`: of every eight, the even ones come first."""
_MODERATE = 2.0**40
"""Float32 holds the products of operands within this factor of 1, and the scale that aligns them."""
_EXPONENT_FIELD = 0x7F800000


@dataclass(frozen=True)
class Multiplier:
    """The types and the depth of one matrix instruction, and the tensor core that executes it."""

    a: str
    b: str
    accumulator: str
    depth: int
    core: TensorCore | None
    """None for integers."""
    saturates: bool = False

    def per_word(self, side: str) -> int:
        return 32 // ELEMENT_BITS[getattr(self, side)]

    def decode(self, side: str, codes: Value, negates: Value | None = None) -> tuple[Value, Value]:
        """The values of the codes in the low bits, and the powers of two with which they enter a step."""
        name = getattr(self, side)
        if self.core is None:
            values = codes.to(Type("s" if name == "s8" else "u", 8)).to(S32).to(F32)
            return values, values
        if name == "tf32":
            values, fmt = (codes & -1 << 13).view(F32), FORMATS["f32"]
        else:
            values = widened(codes & (1 << ELEMENT_BITS[name]) - 1, FORMATS[name])
            fmt = F16 if self.core.widened else FORMATS[name]
        return values if negates is None else select(negates, -values, values), _power(values, fmt)

    def unusual(self, values: Value) -> Value:
        """A mask that is not 0 if any of them needs the general step."""
        is_usual = (abs(values) < _MODERATE) & ((abs(values) > 1 / _MODERATE) | (values == 0))
        return mask_of(~is_usual)


def _power(values: Value, fmt: Format) -> Value:
    """0 for a zero. That of an infinity or a NaN does not matter, but is finite."""
    own = minimum(values.code & _EXPONENT_FIELD, _EXPONENT_FIELD - (1 << 23)).view(F32)
    return select(values == 0, 0, maximum(own, 2.0**fmt.min_exponent))


def _row(of: Pointer, number: Value | int) -> Pointer:
    return Pointer(of.address + number * SLOT_BYTES, F32)


def put_a(
    multiplier: Multiplier,
    operands: Operands,
    register: Value | int,
    words: Value,
    negates: Value | None = None,
) -> Value:
    """Decode one of A's registers. Gives whether it is unusual.

    Even ones hold the upper eight rows, and each pair the next part of K: four lanes' words.
    """
    count, unusual = multiplier.per_word("a"), constant(0)
    for element in range(count):
        values, powers = multiplier.decode("a", words >> 32 // count * element, negates)
        unusual |= multiplier.unusual(values)
        for quad in range(4):
            k, of_row = (
                (register // 2 * 4 + quad) * count + element,
                [lane & -4 | quad for lane in range(LANES)],
            )
            _row(operands.a, 2 * k + register % 2).lanes = values.shuffled(of_row)
            _row(operands.a_powers, 2 * k + register % 2).lanes = powers.shuffled(of_row)
    return unusual


def put_b(operands: Operands, k: Value | int, values: Value, powers: Value) -> None:
    """For up to 32 columns, in the order of `COLUMNS`."""
    store(_row(operands.b, k).address, values)
    store(_row(operands.b_powers, k).address, powers)


def _inverse(power: Value) -> Value:
    return ((2046 << 52) - power.code).view(F64)


_Factors = Callable[[bool, Value | int], tuple[Value, Value]]
"""Gives a's and b's values, or their powers, at a k."""


def _step(core: TensorCore, factors: _Factors, ks: Sequence[int], c: Value, unusual: Value) -> Value:
    top = _power(c, core.accumulator)
    general_top, units = Variable(constant(0, F64).spread()), Variable(constant(0, F64).spread())

    def scale_for(largest: Value) -> Value:
        general_top.now = maximum(largest, 2.0**core.floor_exponent)
        return _inverse(general_top.now) * 2.0**core.aligned_bits

    with when(unusual == 0):
        largest, total = top, constant(0, S32)
        for k in ks:
            a, b = factors(True, k)
            largest = maximum(a * b, largest)
        # A scale beyond float32 comes only where every product is zero.
        scale = minimum(scale_for(largest.to(F64)), 2.0**126).to(F32)
        for k in ks:
            a, b = factors(False, k)
            total += (a * b * scale).to(S32)  # exact, and cut toward zero
        units.now = total.to(F64)
    with when(unusual):
        order, widest = on_stack(by_lane(ks)), Variable(top.to(F64))
        for i in span(0, len(ks)):
            a, b = factors(True, order[i].to(S64))
            widest.now = maximum(a.to(F64) * b.to(F64), widest.now)
        scale = scale_for(widest.now)
        for i in span(0, len(ks)):
            a, b = factors(False, order[i].to(S64))
            units.now += intrinsic("trunc", a.to(F64) * b.to(F64) * scale)
    quantum = general_top.now * 2.0**-core.aligned_bits
    exact = (units.now + intrinsic("trunc", c.to(F64) * _inverse(quantum))) * quantum
    own = clip((exact.code & 0x7FF << 52).view(F64), 2.0**core.accumulator.min_exponent, 2.0**500)
    last_place = own * 2.0**-core.kept_bits
    kept = intrinsic("roundeven" if core.accumulator == F16 else "trunc", exact * _inverse(last_place))
    result = (kept * last_place + 0.0).to(F32)
    return widened(narrowed(result, F16), F16) if core.accumulator == F16 else result


def _sum(multiplier: Multiplier, factors: _Factors, c: Value, unusual: Value) -> Value:
    """Of one instruction, for float accumulators."""
    core, ks = multiplier.core, range(multiplier.depth)
    assert core
    if not core.widened:
        for first in ks[:: core.products]:
            c = _step(core, factors, ks[first : first + core.products], c, unusual)
        return c
    total = constant(0, F32).spread()
    for half in (0, 1):
        total = _step(core.unwidened, factors, [k for k in ks if k % 4 // 2 == half], total, unusual)
    return total + c


def _exact_sum(multiplier: Multiplier, factors: _Factors, c: Value) -> Value:
    total = constant(0, F32)  # 32 products of bytes stay below 2^24
    for k in range(multiplier.depth):
        total = intrinsic("fmuladd", *factors(False, k), total)
    whole = total.to(S32).to(S64) + c
    return (clip(whole, S32.least, S32.greatest) if multiplier.saturates else whole).to(S32)


@cache
def accumulate(multiplier: Multiplier) -> Routine:
    """Adds the product of the decoded operands to the accumulators of `groups` times eight columns.

    `offsets` lists their registers. With `keeps` 0 they count as zeros.
    """

    def add_products(
        operands: Operands, registers: Value, offsets: Value, groups: Value, keeps: Value, unusual: Value
    ) -> None:
        for number in span(0, 4 * groups):
            group, half, odd = number >> 2, number >> 1 & 1, number & 1

            def factors(
                powers: bool, k: Value | int, half: Value = half, place: Value = 8 * group + 4 * odd
            ) -> tuple[Value, Value]:
                a, b = (operands.a_powers, operands.b_powers) if powers else (operands.a, operands.b)
                four = load(_row(b, k).address + 4 * place, F32, 4)
                return _row(a, 2 * k + half).lanes, four.shuffled([lane % 4 for lane in range(LANES)])

            is_packed = multiplier.accumulator == "f16"
            slot = Pointer(registers + Pointer(offsets, S64)[number >> 1 if is_packed else number], U32)
            c, shift = select(keeps != 0, slot.lanes, 0), (16 * odd).to(U32)
            if is_packed:
                code = narrowed(_sum(multiplier, factors, widened(c >> shift & 0xFFFF, F16), unusual), F16)
                slot.lanes = slot.lanes & ~(0xFFFF << shift) | code << shift
            elif multiplier.core:
                slot.lanes = with_gpu_nan(_sum(multiplier, factors, c.view(F32), unusual)).code
            else:
                slot.lanes = _exact_sum(multiplier, factors, c.view(S32)).code

    return Routine(add_products)
