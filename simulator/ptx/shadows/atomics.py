"""What atomic operations do to notes."""

from collections.abc import Callable, Sequence

from zeroulp.simulator.ptx.forms import FLOATS, TYPES, Form
from zeroulp.simulator.ptx.instructions.loads import vector_length
from zeroulp.simulator.ptx.instruments import Execute
from zeroulp.simulator.ptx.jit.control import each_lane, when
from zeroulp.simulator.ptx.jit.records import load, on_stack
from zeroulp.simulator.ptx.jit.values import (
    F64,
    Value,
    select,
)
from zeroulp.simulator.ptx.rounding import is_negative
from zeroulp.simulator.ptx.shadows.arithmetic import FUNCTIONS
from zeroulp.simulator.ptx.shadows.memory import host_addresses, load_notes, store_from, store_notes
from zeroulp.simulator.ptx.shadows.notes import (
    Element,
    byte_of,
    copy_notes,
    elements_of,
    masks_of,
    note_loss,
    noted_lanes,
    read,
    read_notes,
    with_rounding,
    write_notes,
)
from zeroulp.simulator.ptx.shadows.state import WarpShadows
from zeroulp.simulator.ptx.state import Warp


def atomic_rule(gives_old: bool, form: Form, execute: Execute) -> None:
    """The lanes go one at a time, since several may name one address."""
    name, count, warp = form.choice(TYPES), vector_length(form), form.warp
    type, spare = TYPES[name], WarpShadows(warp.extra).spare
    address, *sources = form.operands()[gives_old : gives_old + (3 if "cas" in form.modifiers else 2)]
    hosts, given = host_addresses(form, address, count * type.size), sources[-1].items()
    combine = _combination(form, name)
    elements = elements_of("f32" if name in ("s32", "u32") else name) if combine else []
    operands = [[read(form, x, element) for element in elements] for x in given]
    for lane in each_lane(form.mask):
        mask, places = 1 << lane, [hosts[lane] + number * type.size for number in range(count)]
        befores = [load(place, type.unsigned) for place in places]
        execute(mask)
        for number, (place, before) in enumerate(zip(places, befores, strict=True)):
            after, offset = load(place, type.unsigned), number * type.size
            load_notes(warp, spare, type.size, hosts.address, offset, mask)
            olds = [_in_memory(warp, spare, element, before, mask) for element in elements]
            if combine:
                _update_notes(warp, spare + 8, elements, combine, olds, operands[number], after, mask)
                store_notes(warp, spare + 8, type.size, hosts.address, offset, mask)
            else:
                with when(after == given[number].read_lane(type.unsigned, lane)):
                    store_from(form, given[number], 0, type.size, hosts, offset, mask)
            if gives_old and (target := form.operands()[0].items()[number]).bits:
                copy_notes(warp, byte_of(target), spare, type.size, mask)
    if not combine and not {"exch", "cas"} & {*form.modifiers}:
        note_loss(warp, noted_lanes(form, given))


def _combination(form: Form, name: str) -> Callable[[Value, Value], Value] | None:
    """On real values. Kernels take the extreme of float32s as that of their bits."""
    if name in FLOATS:
        return FUNCTIONS[form.choice(("add", "min", "max"))]
    if name not in ("s32", "u32") or not (operation := form.option(("min", "max"), None)):
        return None

    def of_bits(a: Value, b: Value) -> Value:
        a_is_less = select(
            is_negative(a) == is_negative(b), abs(a) < abs(b), is_negative(a) == (name == "s32")
        )
        return select(a_is_less == (operation == "min"), a, b)

    return of_bits


def _value_in(element: Element, word: Value) -> Value:
    return (
        word.view(F64) if element.type == F64 else element.decoded(word >> 8 * element.first_byte)
    ).spread()


def _in_memory(warp: Warp, byte: Value, element: Element, word: Value, mask: Value) -> tuple[Value, Value]:
    value = _value_in(element, word)
    return value, read_notes(warp, byte + element.noted_byte, mask, True, value)


def _update_notes(
    warp: Warp,
    byte: Value,
    elements: Sequence[Element],
    combine: Callable[[Value, Value], Value],
    olds: Sequence[tuple[Value, Value]],
    operands: Sequence[tuple[Value, Value]],
    word: Value,
    mask: Value,
) -> None:
    for place in range(word.type.size):
        masks_of(warp)[byte + place] = 0
    for element, (old, old_shadow), (x, shadow) in zip(elements, olds, operands, strict=True):
        value = _value_in(element, word)
        new = with_rounding(warp, combine(old_shadow, shadow), value, combine(old, x))
        write_notes(warp, byte + element.noted_byte, mask, on_stack(value).address, on_stack(new).address)
