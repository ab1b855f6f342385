"""The notes on registers: reading a value's shadow, and giving it one."""

from collections.abc import Sequence
from typing import NamedTuple

from zeroulp.simulator.formats import FORMATS, Format
from zeroulp.simulator.ptx.forms import TYPES, Form
from zeroulp.simulator.ptx.jit.control import Variable, each_lane, give, span, when
from zeroulp.simulator.ptx.jit.records import Pointer, on_stack
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import (
    ALL_LANES,
    F32,
    F64,
    S64,
    U32,
    Number,
    Type,
    Value,
    constant,
    flags_of,
    mask_of,
    select,
)
from zeroulp.simulator.ptx.operands import Operand
from zeroulp.simulator.ptx.rounding import is_nan, widened, with_sign
from zeroulp.simulator.ptx.shadows.state import CHECK_KEY, LaunchShadows, Notes, WarpShadows, site_of
from zeroulp.simulator.ptx.state import Warp

_FRACTION, _EXPONENT = 0x7FFFFF, 0x7F800000


class Element(NamedTuple):
    """How one number lies in a register."""

    type: Type
    """That of its code."""
    fmt: Format | None = None
    """For a float narrower than float32."""
    first_byte: int = 0

    @property
    def is_float(self) -> bool:
        return bool(self.fmt) or self.type.kind == "f"

    @property
    def noted_byte(self) -> int:
        return self.first_byte + (self.type.size - 1 if self.is_float else 0)

    def value(self, operand: Operand) -> Value:
        """As float64."""
        if self.type.size >= 4:
            return operand.read(self.type).to(F64)
        return self.decoded(operand.read(U32) >> 8 * self.first_byte)

    def decoded(self, words: Value) -> Value:
        """Of one of up to 32 bits, from the low bits of these."""
        codes = words.to(self.type.unsigned).view(self.type)
        return (widened(codes, self.fmt) if self.fmt else codes).to(F64)


def elements_of(name: str) -> list[Element]:
    """Of one of PTX's types."""
    stem = name.removesuffix("x2")
    if stem in ("f16", "bf16", "e4m3", "e5m2"):
        type = Type("u", FORMATS[stem].width_bits)
        return [Element(type, FORMATS[stem], type.size * i) for i in range(2 if name != stem else 1)]
    return [Element(F32 if name == "tf32" else TYPES[name])]


def masks_of(warp: Warp) -> Pointer:
    return Pointer(WarpShadows(warp.extra).masks, U32)


def notes_at(warp: Warp, byte: Value) -> Notes:
    return WarpShadows(warp.extra).notes[byte]


def byte_of(operand: Operand, place: Number = 0) -> Value:
    """The number of a register's byte. What is no register gets one that never has notes."""
    return (operand.offset >> 5) + place if operand.bits else constant(0)


def noted_lanes(form: Form, operands: Sequence[Operand]) -> Value:
    """Those that execute, and have a note on any byte of these."""
    found, masks = constant(0), masks_of(form.warp)
    for operand in operands:
        for place in range(operand.bits // 8):
            found |= masks[byte_of(operand, place)]
    return found & form.mask


def clear(form: Form, operand: Operand) -> None:
    masks = masks_of(form.warp)
    for place in range(-(-operand.bits // 8)):
        masks[byte_of(operand, place)] &= ~form.mask


def note_loss(warp: Warp, lanes: Value) -> None:
    with when(lanes):
        site_of(warp).losses = 1


def note_flip(warp: Warp, lanes: Value) -> None:
    with when(lanes):
        site_of(warp).flips = 1


def check_of(value: Value) -> Value:
    return value.to(F32).code ^ CHECK_KEY


def followed(value: Value, shadow: Value, check: Value, is_float: Value) -> tuple[Value, Value]:
    """The shadow of a value, given its note, and whether the note still applies.

    Since it was made, integer operations may have changed a float's sign or exponent, or rounded it.
    """
    now, then = value.to(F32), (check ^ CHECK_KEY).view(F32)
    is_normal = (now.code & _EXPONENT != 0) & (then.code & _EXPONENT != 0) & (abs(then) < float("inf"))
    is_scaled = is_float & is_normal & ((now.code ^ then.code) & _FRACTION == 0)
    is_near = (now.code & 0x1FFF == 0) & (abs(abs(now) - abs(then)) <= abs(then) * 2.0**-7)
    is_rounded = is_float & (is_near | (abs(now) == abs(then)))
    sign = with_sign(constant(1, F64), value) * with_sign(constant(1, F32), then).to(F64)
    moved = shadow * select(is_scaled, value / then.to(F64), sign)
    is_same, is_followed = now.code == then.code, is_scaled | is_rounded
    return select(is_same, shadow, select(is_followed, moved, value)), is_same | is_followed


@Routine
def _read(warp: Warp, byte: Value, lanes: Value, is_float: Value, values: Value) -> None:
    """Turn the values at this address into their shadows, for the lanes that have notes."""
    notes, room = notes_at(warp, byte), Pointer(values, F64)
    value, has_note = room.lanes, flags_of(lanes)
    with when(lanes & mask_of(check_of(value) != notes.checks.lanes) == 0):
        room.lanes = select(has_note, notes.shadows.lanes, value)
        give()
    shadow, applies = followed(value, notes.shadows.lanes, notes.checks.lanes, is_float != 0)
    note_loss(warp, lanes & ~mask_of(applies))
    room.lanes = select(has_note, shadow, value)


def read_notes(warp: Warp, byte: Value, mask: Number, is_float: bool, values: Value) -> Value:
    """The shadows of some lanes' values, whose notes lie on this byte."""
    room = on_stack(values)
    with when(lanes := masks_of(warp)[byte].to(S64) & mask):
        _read(warp, byte, lanes, int(is_float), room.address)
    return room.lanes


def read(form: Form, operand: Operand, element: Element) -> tuple[Value, Value]:
    """A number as it is, and its shadow."""
    value, warp = element.value(operand), form.warp
    if operand.bits:
        others = constant(0)
        for place in range(element.first_byte, element.first_byte + element.type.size):
            others |= masks_of(warp)[byte_of(operand, place)] if place != element.noted_byte else 0
        note_loss(warp, others & form.mask)
        return value, read_notes(
            warp, byte_of(operand, element.noted_byte), form.mask, element.is_float, value
        )
    if not (operand.is_constant and element.is_float and operand.number < 4):
        return value, value
    meant = site_of(warp).constants[2 * operand.number + int(element.first_byte > 0)]
    return value, select((site_of(warp).has_constants != 0) & ~is_nan(meant), meant, value)


def _without_kept_overflows(warp: Warp, lanes: Value, value: Value, shadow: Value) -> Value:
    """An infinity with no note is its own shadow."""
    left = Variable(lanes)
    with when(infinite := lanes & mask_of(abs(value) == float("inf"))):
        overflows = infinite & mask_of(abs(shadow) < float("inf"))
        with when((overflows != 0) & (site_of(warp).overflows == 0)):
            site_of(warp).overflows = 1
        with when(LaunchShadows(warp.launch.extra).keeps_overflows):
            left.now = lanes & ~overflows
    return left.now


@Routine
def write_notes(warp: Warp, byte: Value, mask: Value, values: Value, shadows: Value) -> None:
    """Note the shadows at one address that differ from the values at the other."""
    value, shadow, notes = Pointer(values, F64).lanes, Pointer(shadows, F64).lanes, notes_at(warp, byte)
    lanes = mask & mask_of((value != shadow) & ~(is_nan(value) & is_nan(shadow)))
    lanes = _without_kept_overflows(warp, lanes, value, shadow)
    masks_of(warp)[byte] = masks_of(warp)[byte] & ~mask | lanes
    with when(lanes == 0):
        give()
    with when(site_of(warp).rounds == 0):  # a store from every core would be slow
        site_of(warp).rounds = 1
    with when(mask == ALL_LANES):
        notes.shadows.lanes, notes.checks.lanes = shadow, check_of(value)
        give()
    for lane in each_lane(lanes):
        notes.shadows[lane] = Pointer(shadows, F64)[lane]
        notes.checks[lane] = check_of(Pointer(values, F64)[lane])


def write(form: Form, operand: Operand, element: Element, shadow: Value, exact: Value | None = None) -> None:
    """Give the number in a cleared register its shadow.

    `exact` is what the instruction would give for its actual operands if it did not round.
    """
    if not operand.bits:
        return
    value = element.value(operand)
    if exact is not None:
        shadow = with_rounding(form.warp, shadow, value, exact)
    rooms = on_stack(value).address, on_stack(shadow.spread()).address
    write_notes(form.warp, byte_of(operand, element.noted_byte), form.mask, *rooms)


def with_rounding(warp: Warp, shadow: Value, value: Value, exact: Value) -> Value:
    """With the instruction's own rounding error put back, if that is asked for."""
    result = Variable(shadow)
    with when(site_of(warp).keeps_rounding):
        result.now = shadow + select(abs(value - exact) < float("inf"), value - exact, 0)
    return result.now


@Routine
def copy_notes(warp: Warp, target: Value, source: Value, count: Value, mask: Value) -> None:
    """From so many bytes of a register to those of another, in some lanes."""
    masks = masks_of(warp)
    for place in span(0, count):
        lanes, (to, of) = (
            masks[source + place].to(S64) & mask,
            (notes_at(warp, x + place) for x in (target, source)),
        )
        masks[target + place] = others = masks[target + place].to(S64) & ~mask
        masks[target + place] |= lanes
        with when((lanes != 0) & (others == 0)):
            to.shadows.lanes, to.checks.lanes = of.shadows.lanes, of.checks.lanes
        for lane in each_lane(select(others == 0, 0, lanes)):
            to.shadows[lane], to.checks[lane] = of.shadows[lane], of.checks[lane]
