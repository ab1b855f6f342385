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
    S16,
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
    select,
)
from zeroulp.simulator.ptx.rounding import narrowed, widened, with_gpu_nan
from zeroulp.simulator.ptx.state import Factor

ELEMENT_BITS = {"f16": 16, "bf16": 16, "tf32": 32, "e4m3": 8, "e5m2": 8, "s8": 8, "u8": 8}
COLUMNS = [8 * (place // 8) + 2 * (place % 4) + place % 8 // 4 for place in range(LANES)]
"""The column at each place of a row of B's `Factor`: of every eight, the even ones come first."""
_MODERATE = 39
"""Float32 holds the products of operands whose exponents are this near 0, and the scale that aligns them."""
_MODERATE_SUM = 100
"""It also holds the grid of an accumulator whose exponent is this near 0, and any sum on that grid."""
_ABSENT = -1000
"""The exponent of a zero."""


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
        """The values of the codes in the low bits, and the exponents with which they enter a step."""
        name = getattr(self, side)
        if self.core is None:
            values = codes.to(Type("s" if name == "s8" else "u", 8)).to(S32).to(F32)
            return values, constant(0, S16).spread()
        if name == "tf32":
            values, fmt = (codes & -1 << 13).view(F32), FORMATS["f32"]
        else:
            values = widened(codes & (1 << ELEMENT_BITS[name]) - 1, FORMATS[name])
            fmt = F16 if self.core.widened else FORMATS[name]
        return values if negates is None else select(negates, -values, values), _exponent(values, fmt, S16)

    def unusual(self, exponents: Value) -> Value:
        """A mask that is not 0 if any of them needs the general step."""
        return _beyond(exponents, _MODERATE)


def _beyond(exponents: Value, limit: int) -> Value:
    return mask_of(((exponents + limit).code > 2 * limit) & (exponents != _ABSENT))


def _exponent(values: Value, fmt: Format, type: Type) -> Value:
    """That of an infinity or a NaN does not matter, but is not moderate."""
    own = ((values.code >> 23).to(type) & 0xFF) - 127
    return select(values == 0, _ABSENT, maximum(own, fmt.min_exponent))


def _power_of_two(exponent: Value, type: Type) -> Value:
    return (exponent + 127 << 23 if type == F32 else exponent.to(S64) + 1023 << 52).view(type)


def _row(of: Pointer, number: Value | int) -> Pointer:
    return Pointer(of.address + number * (LANES * of.type.size), of.type)


def put_a(
    multiplier: Multiplier,
    a: Factor,
    register: Value | int,
    words: Value,
    negates: Value | None = None,
) -> Value:
    """Decode one of A's registers. Gives whether it is unusual.

    Even ones hold the upper eight rows, and each pair the next part of K: four lanes' words.
    """
    count, unusual = multiplier.per_word("a"), constant(0)
    for element in range(count):
        values, exponents = multiplier.decode("a", words >> 32 // count * element, negates)
        unusual |= multiplier.unusual(exponents)
        for quad in range(4):
            k, of_row = (
                (register // 2 * 4 + quad) * count + element,
                [lane & -4 | quad for lane in range(LANES)],
            )
            _row(a[register % 2].values, k).lanes = values.shuffled(of_row)
            _row(a[register % 2].exponents, k).lanes = exponents.shuffled(of_row)
    return unusual


def put_b(b: Factor, k: Value | int, values: Value, exponents: Value) -> None:
    """For up to 32 columns, in the order of `COLUMNS`."""
    store(_row(b.values, k).address, values)
    store(_row(b.exponents, k).address, exponents)


def _inverse(power: Value) -> Value:
    return ((2046 << 52) - power.code).view(F64)


_Factors = Callable[[bool, Value | int], tuple[Value, Value]]
"""Gives a's and b's values, or their exponents, at a k."""


def _step(core: TensorCore, factors: _Factors, ks: Sequence[int], c: Value, unusual: Value) -> Value:
    of_c, of_products = _exponent(c, core.accumulator, S32), constant(core.floor_exponent, S16)
    for k in ks:
        a, b = factors(True, k)
        of_products = maximum(a + b, of_products)
    top, result = maximum(of_c, of_products), Variable(c)
    units, is_done = Variable(constant(0, F64).spread()), Variable(0)
    with when(unusual == 0):
        # A top below this comes only where every product is zero.
        grid, total = maximum(top, -_MODERATE_SUM) - core.aligned_bits, constant(0, S32)
        scale = _power_of_two(-grid, F32)
        for k in ks:
            a, b = factors(False, k)
            total += (a * b * scale).to(S32)  # exact, and cut toward zero
        if core.accumulator != F16:
            with when(_beyond(of_c, _MODERATE_SUM) == 0):
                result.now = _cut_sum(total, (c * scale).to(S32), core.kept_bits) * _power_of_two(grid, F32)
                is_done.now = 1
        with when(is_done.now == 0):
            units.now = total.to(F64)
    with when(is_done.now == 0):
        quantum = _power_of_two(top - core.aligned_bits, F64)
        scale, order = _inverse(quantum), on_stack(by_lane(ks))
        for i in span(0, select(unusual == 0, 0, len(ks))):
            a, b = factors(False, order[i].to(S64))
            units.now += intrinsic("trunc", a.to(F64) * b.to(F64) * scale)
        exact = (units.now + intrinsic("trunc", c.to(F64) * scale)) * quantum
        result.now = with_gpu_nan(_rounded(core, exact))
    return result.now


def _cut_sum(x: Value, y: Value, kept_bits: int) -> Value:
    """As a float32 with so many fraction bits, cut toward zero. The sum may need 33 bits."""
    is_negative = (x & y) + ((x ^ y) >> 1) < 0
    size = select(is_negative, -(x + y), x + y).code
    # With the bit after the first 24 cleared, rounding to nearest goes down.
    code = (size & ~(size >> 24)).to(F32).code & -1 << 23 - kept_bits
    return select(is_negative, code | 1 << 31, code).view(F32)


def _rounded(core: TensorCore, exact: Value) -> Value:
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
    return with_gpu_nan(total + c)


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
        of_a: Factor,
        of_b: Factor,
        registers: Value,
        offsets: Value,
        groups: Value,
        keeps: Value,
        unusual: Value,
    ) -> None:
        for number in span(0, 4 * groups):
            group, half, odd = number >> 2, number >> 1 & 1, number & 1

            def factors(
                exponents: bool, k: Value | int, half: Value = half, place: Value = 8 * group + 4 * odd
            ) -> tuple[Value, Value]:
                a, b = (x.exponents if exponents else x.values for x in (of_a[half], of_b))
                four = load(_row(b, k).address + b.type.size * place, b.type, 4)
                return _row(a, k).lanes, four.shuffled([lane % 4 for lane in range(LANES)])

            is_packed = multiplier.accumulator == "f16"
            slot = Pointer(registers + Pointer(offsets, S64)[number >> 1 if is_packed else number], U32)
            c, shift = select(keeps != 0, slot.lanes, 0), (16 * odd).to(U32)
            if is_packed:
                code = narrowed(_sum(multiplier, factors, widened(c >> shift & 0xFFFF, F16), unusual), F16)
                slot.lanes = slot.lanes & ~(0xFFFF << shift) | code << shift
            elif multiplier.core:
                slot.lanes = _sum(multiplier, factors, c.view(F32), unusual).code
            else:
                slot.lanes = _exact_sum(multiplier, factors, c.view(S32)).code

    return Routine(add_products)
