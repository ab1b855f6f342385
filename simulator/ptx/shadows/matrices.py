"""What matrix instructions do to shadows: a product in float64, of 16 rows at a time."""

from collections.abc import Iterator, Sequence
from functools import cache

from zeroulp.simulator.ptx.faults import checked
from zeroulp.simulator.ptx.forms import Form
from zeroulp.simulator.ptx.instructions.mma import dimensions, multiplier_of
from zeroulp.simulator.ptx.instructions.wgmma import (
    ADDS,
    NEGATES_A,
    NEGATES_B,
    TRANSPOSES_A,
    TRANSPOSES_B,
    complete_up_to,
    operand_address,
)
from zeroulp.simulator.ptx.instruments import Execute
from zeroulp.simulator.ptx.jit.control import Variable, span, stack_room, when
from zeroulp.simulator.ptx.jit.records import Fields, Pointer, Record, load, on_stack
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import (
    ALL_LANES,
    F64,
    LANES,
    S64,
    U32,
    Value,
    constant,
    intrinsic,
    lane_numbers,
    minimum,
    select,
)
from zeroulp.simulator.ptx.operands import Operand
from zeroulp.simulator.ptx.shadows.memory import load_notes
from zeroulp.simulator.ptx.shadows.notes import (
    Element,
    clear,
    elements_of,
    masks_of,
    read,
    read_notes,
    with_rounding,
    write,
    write_notes,
)
from zeroulp.simulator.ptx.shadows.state import WarpShadows, site_of
from zeroulp.simulator.ptx.state import PRODUCT_QUEUE, Product, Warp
from zeroulp.simulator.ptx.tensor_step import Multiplier

_ROWS, _DEPTH, _COLUMNS = 16, 32, 256


class _Factors(Record):
    a = Fields(_DEPTH * _ROWS, F64)
    b = Fields(_DEPTH * _COLUMNS, F64)
    """K is the slow axis of both."""


def _both() -> tuple[_Factors, _Factors]:
    """Room for the operands as they are, and for their shadows."""
    return _Factors(stack_room(_Factors.size)), _Factors(stack_room(_Factors.size))


def _in_a_word(name: str) -> list[Element]:
    first = elements_of(name)[0]
    return [first._replace(first_byte=byte) for byte in range(0, 4, first.type.size)]


@Routine
def _add_products(factors: _Factors, depth: Value, number: Value, sums: Value) -> None:
    """To the 32 at this address, which are those of the accumulator of this number."""
    total, first_row, first_column = (
        Variable(Pointer(sums, F64).lanes),
        8 * (number >> 1 & 1),
        8 * (number >> 2) + (number & 1),
    )
    for k in span(0, depth):
        a = load(factors.a.address + 8 * (k * _ROWS + first_row), F64, 8).shuffled(
            [lane >> 2 for lane in range(LANES)]
        )
        b = load(factors.b.address + 8 * (k * _COLUMNS + first_column), F64, 7)
        total.now = intrinsic("fmuladd", a, b.shuffled([lane % 4 * 2 for lane in range(LANES)]), total.now)
    Pointer(sums, F64).lanes = total.now


def _sums(
    warp: Warp, both: Sequence[_Factors], depth: int, number: Value | int, c: Sequence[Value]
) -> tuple[Value, Value]:
    """From the actual operands, if the rounding is to be kept, and from their shadows."""
    exact, shadow = map(on_stack, c)
    with when(site_of(warp).keeps_rounding):
        _add_products(both[0], depth, number, exact.address)
    _add_products(both[1], depth, number, shadow.address)
    return exact.lanes, shadow.lanes


def _scatter(rooms: Sequence[Pointer], places: Value, pair: Sequence[Value]) -> None:
    at, values = on_stack(places.to(S64)), [on_stack(x) for x in pair]
    for lane in span(0, LANES):
        for room, x in zip(rooms, values, strict=True):
            room[at[lane]] = x[lane]


def _take_fragment(
    form: Form, both: Sequence[_Factors], side: str, registers: Sequence[Operand], name: str, halves: int
) -> None:
    """A's registers alternate between so many `halves` of eight rows."""
    elements, lane = _in_a_word(name) if name != "f64" else elements_of(name), lane_numbers()
    for number, register in enumerate(registers):
        for place, element in enumerate(elements):
            k = (number // halves * 4 + (lane & 3)) * len(elements) + place
            places = k * (_ROWS if side == "a" else _COLUMNS) + number % halves * 8 + (lane >> 2)
            _scatter([getattr(x, side) for x in both], places, read(form, register, element))


def _accumulators(operand: Operand, name: str) -> list[tuple[Operand, Element]]:
    return [
        (register, element)
        for register in operand.items()
        for element in elements_of("f16x2" if name == "f16" else name)
    ]


def mma_rule(form: Form, execute: Execute) -> None:
    (m, _, k), (d, a, b, c), both = dimensions(form), form.operands(), _both()
    multiplier = (
        Multiplier("f64", "f64", "f64", k, None) if "f64" in form.modifiers else multiplier_of(form, "mma", k)
    )
    form.converge()
    _take_fragment(form, both, "a", a.items(), multiplier.a, m // 8)
    _take_fragment(form, both, "b", b.items(), multiplier.b, 1)
    parts = enumerate(_accumulators(c, multiplier.accumulator))
    sums = [_sums(form.warp, both, k, number, read(form, *part)) for number, part in parts]
    execute()
    for register in d.items():
        clear(form, register)
    for part, (exact, shadow) in zip(_accumulators(d, multiplier.accumulator), sums, strict=True):
        write(form, *part, shadow, exact)


@cache
def _shared_reader(name: str) -> Routine:
    element = elements_of(name)[0]

    def read_shared(
        warp: Warp, descriptor: Value, transposes: Value, rows: Value, k: Value, values: Value, shadows: Value
    ) -> None:
        """For each lane's row, the element at k. The instruction itself reports a wrong address."""
        row, size, spare = Pointer(rows, U32).lanes, element.type.size, WarpShadows(warp.extra).spare
        address = operand_address(descriptor, False, row, (k * size).to(U32))
        if size == 2:
            address = select(transposes != 0, operand_address(descriptor, True, row, k.to(U32)), address)
        address = minimum(address.to(S64), warp.launch.shared_end - size)
        value = element.decoded(Pointer(warp.block.shared, element.type.unsigned)[address >> size // 2])
        load_notes(
            warp, spare, 1, on_stack(warp.block.shared + address).address, element.noted_byte, ALL_LANES
        )
        Pointer(values, F64).lanes = value
        Pointer(shadows, F64).lanes = read_notes(warp, spare, ALL_LANES, element.is_float, value)

    return Routine(read_shared)


def _take_shared(
    warp: Warp, multiplier: Multiplier, both: Sequence[_Factors], side: str, product: Product, count: int
) -> None:
    """A row of A takes half the lanes, and the next one overwrites the rest."""
    descriptor, flag, pitch = (
        (product.a_descriptor, TRANSPOSES_A, _ROWS)
        if side == "a"
        else (product.b_descriptor, TRANSPOSES_B, _COLUMNS)
    )
    first_row = 16 * (warp.index & 3) if side == "a" else constant(0)
    for first in span(0, count, LANES):
        rows = on_stack((first_row + minimum(first + lane_numbers(), count - 1)).to(U32))
        for k in span(0, multiplier.depth):
            rooms = (getattr(x, side).address + 8 * (k * pitch + first) for x in both)
            _shared_reader(getattr(multiplier, side))(
                warp, descriptor, product.flags & flag, rows.address, k, *rooms
            )


def wgmma_rule(form: Form, execute: Execute) -> None:
    """The product is completed at once, which differs only in a race."""
    (_, n, k), (d, a, *_), warp, both = dimensions(form), form.operands(), form.warp, _both()
    multiplier = multiplier_of(form, "wgmma", k)
    execute()
    product = warp.products[(warp.product_queue.tail - 1) % PRODUCT_QUEUE]
    if a.is_group:
        _take_fragment(form, both, "a", a.items(), multiplier.a, 2)
    else:
        _take_shared(warp, multiplier, both, "a", product, _ROWS)
    _take_shared(warp, multiplier, both, "b", product, n)
    with when((product.flags & NEGATES_A != 0) ^ (product.flags & NEGATES_B != 0)):
        for factors in both:
            for at in span(0, k * _ROWS):
                factors.a[at] = -factors.a[at]
    elements = elements_of("f16x2" if multiplier.accumulator == "f16" else multiplier.accumulator)
    offsets, count = Pointer(product.accumulators, S64), len(d.items())
    exacts, shadows = (stack_room(8 * LANES * count * len(elements)) for _ in range(2))

    def each_accumulator() -> Iterator[tuple[Value, Value, Element, Value]]:
        """Its number, the byte of its note, its element, and its value."""
        for register in span(0, count):
            words = Pointer(warp.registers + offsets[register], U32).lanes
            for place, element in enumerate(elements):
                byte = (offsets[register] >> 5) + element.noted_byte
                yield (
                    register * len(elements) + place,
                    byte,
                    element,
                    element.decoded(words >> 8 * element.first_byte),
                )

    for number, byte, element, value in each_accumulator():
        c = value, read_notes(warp, byte, ALL_LANES, element.is_float, value)
        sums = _sums(warp, both, k, number, [select(product.flags & ADDS != 0, x, 0) for x in c])
        for room, x in zip((exacts, shadows), sums, strict=True):
            Pointer(room + 8 * LANES * number, F64).lanes = x
    checked(complete_up_to(warp, warp.product_queue.tail))
    for number, byte, element, value in each_accumulator():
        for place in range(element.first_byte, element.first_byte + element.type.size):
            masks_of(warp)[byte - element.noted_byte + place] = 0
        exact, shadow = (Pointer(room + 8 * LANES * number, F64).lanes for room in (exacts, shadows))
        write_notes(
            warp,
            byte,
            ALL_LANES,
            on_stack(value).address,
            on_stack(with_rounding(warp, shadow, value, exact)).address,
        )
