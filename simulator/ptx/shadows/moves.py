"""What instructions that move or combine bytes do to notes."""

from collections.abc import Callable, Sequence

from zeroulp.simulator.ptx.forms import TYPES, Form
from zeroulp.simulator.ptx.instructions.lanes import SHUFFLES, shuffle_sources
from zeroulp.simulator.ptx.instruments import Execute
from zeroulp.simulator.ptx.jit.control import Loop, Variable, each_lane, first_lane, span, when
from zeroulp.simulator.ptx.jit.records import on_stack
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import (
    BOOL,
    S64,
    U32,
    Number,
    Type,
    Value,
    as_value,
    flags_of,
    mask_of,
    minimum,
    select,
)
from zeroulp.simulator.ptx.operands import Operand
from zeroulp.simulator.ptx.rounding import is_negative
from zeroulp.simulator.ptx.shadows.arithmetic import flipped
from zeroulp.simulator.ptx.shadows.notes import (
    byte_of,
    clear,
    copy_notes,
    masks_of,
    note_flip,
    note_loss,
    noted_lanes,
    notes_at,
)
from zeroulp.simulator.ptx.shadows.state import SPARE_BYTES, WarpShadows
from zeroulp.simulator.ptx.state import Warp

Take = Callable[..., None]
"""Puts an operand's notes on the result: from a byte, to a byte, a count of bytes, and the lanes."""


def _routed(
    form: Form, execute: Execute, targets: Sequence[Operand], size: int, route: Callable[[Take], None]
) -> None:
    """The targets, of `size` bytes each, get the notes that `route` takes. Those pass through spare bytes."""
    warp, spare = form.warp, WarpShadows(form.warp.extra).spare
    is_noted = noted_lanes(form, [x for operand in form.operands()[1:] for x in operand.leaves]) != 0

    def take(source: Operand, of: Number, to: Number, count: Number, lanes: Value | None = None) -> None:
        if source.bits:
            copy_notes(
                warp,
                spare + to,
                byte_of(source, of),
                count,
                form.mask if lanes is None else lanes & form.mask,
            )

    with when(is_noted):
        for place in range(SPARE_BYTES):
            masks_of(warp)[spare + place] = 0
        route(take)
    execute()
    for number, target in enumerate(targets):
        clear(form, target)
        if target.bits > 1:
            with when(is_noted):
                copy_notes(warp, byte_of(target), spare + number * size, size, form.mask)


def _size(form: Form) -> int:
    return form.type(TYPES).size


def move(form: Form, execute: Execute) -> None:
    size, (target, source) = _size(form), form.operands()
    targets, sources = target.items(), source.items()

    def route(take: Take) -> None:
        for number, item in enumerate(sources):
            take(item, 0, number * size // len(sources), size // len(sources))

    _routed(form, execute, targets, size // len(targets), route)


def resizing(form: Form, execute: Execute) -> None:
    """A conversion between integers."""
    size, (target, source) = min(_size(form), _size(form)), form.operands()
    _routed(form, execute, [target], size, lambda take: take(source, 0, 0, size))


def _whole_bytes(form: Form, counts: Sequence[Operand], data: Sequence[Operand]) -> list[Value]:
    """Counts of bits as counts of bytes. Notes are lost unless all lanes have the same multiples of eight."""
    found, are_whole = [], Variable(1)
    for operand in counts:
        bits = operand.read(U32)
        first = bits[first_lane(form.mask)].to(S64)
        are_whole.now &= form.mask & mask_of((bits != first) | (bits & 7 != 0)) == 0
        found.append(minimum(first >> 3, 8))
    note_loss(form.warp, select(are_whole.now == 0, noted_lanes(form, data), 0))
    return [select(are_whole.now == 0, 8, count) for count in found]


def shift(name: str, form: Form, execute: Execute) -> None:
    size, (target, source, count) = _size(form), form.operands()

    def route(take: Take) -> None:
        (by,) = _whole_bytes(form, [count], [source])
        take(source, *((0, by) if name == "shl" else (by, 0)), size - by)

    _routed(form, execute, [target], size, route)


def extraction(form: Form, execute: Execute) -> None:
    size, (target, source, *counts) = _size(form), form.operands()

    def route(take: Take) -> None:
        start, length = _whole_bytes(form, counts, [source])
        take(source, start, 0, minimum(length, size - start))

    _routed(form, execute, [target], size, route)


def insertion(form: Form, execute: Execute) -> None:
    size, (target, field, base, *counts) = _size(form), form.operands()

    def route(take: Take) -> None:
        start, length = _whole_bytes(form, counts, [field, base])
        take(base, 0, 0, size)
        take(field, 0, start, minimum(length, size - start))

    _routed(form, execute, [target], size, route)


def permutation(form: Form, execute: Execute) -> None:
    target, a, b, selectors = form.operands()

    def route(take: Take) -> None:
        nibbles = selectors.read(U32)
        for place in span(0, 4):
            chosen, left = nibbles >> (4 * place).to(U32) & 15, Variable(form.mask)
            with Loop() as loop:
                loop.end_if(left.now == 0)
                nibble = chosen[first_lane(left.now)].to(S64)
                lanes = left.now & mask_of(chosen == nibble)
                left.now &= ~lanes
                take(a, nibble & 3, place, nibble < 4, lanes)
                take(b, nibble & 3, place, nibble >> 2 == 1, lanes)

    _routed(form, execute, [target], 4, route)


@Routine
def _compare_signs(warp: Warp, byte: Value, lanes: Value) -> None:
    """For a sign that is taken apart from its float."""
    notes = notes_at(warp, byte)
    note_flip(warp, lanes & mask_of(is_negative(notes.shadows.lanes) != (notes.checks.lanes >> 31 != 0)))


@Routine
def _drop_signs(warp: Warp, byte: Value, lanes: Value) -> None:
    notes = notes_at(warp, byte)
    notes.shadows.lanes = select(flags_of(lanes), abs(notes.shadows.lanes), notes.shadows.lanes)
    notes.checks.lanes = select(flags_of(lanes), notes.checks.lanes & 0x7FFFFFFF, notes.checks.lanes)


def bytewise(name: str, form: Form, execute: Execute) -> None:
    """Logic and addition keep a note on its byte, and a later reader checks that it still applies.

    Of two notes the first operand's stays. One whose byte is masked away, but for a sign, is dropped.
    """
    size, (target, *sources) = _size(form), form.operands()
    type, sources = Type("u", 8 * size), sources[:3]

    def route(take: Take) -> None:
        for number, source in reversed(list(enumerate(sources))):
            for place in range(size if source.bits else 0):
                lanes = masks_of(form.warp)[byte_of(source, place)].to(S64)
                if name == "and":
                    kept = sources[1 - number].read(type) >> 8 * place & 0xFF
                    with when(signs := lanes & form.mask & mask_of(kept == 0x80)):
                        _compare_signs(form.warp, byte_of(source, place), signs)
                    lanes &= mask_of(kept & 0x7F != 0)
                with when(lanes):
                    take(source, place, place, 1, lanes)
                    if name == "and" and place % 2:
                        spare = WarpShadows(form.warp.extra).spare
                        _drop_signs(form.warp, spare + place, lanes & mask_of(kept == 0x7F))

    _routed(form, execute, [target], size, route)


def selection(form: Form, execute: Execute) -> None:
    """Of bytes whose type is not known, so the shadows cannot choose otherwise."""
    size, (target, a, b, predicate) = _size(form), form.operands()
    type = Type("u", 8 * size)
    note_flip(
        form.warp,
        form.mask
        & flipped(form, predicate)
        & (mask_of(a.read(type) != b.read(type)) | noted_lanes(form, [a, b])),
    )

    def route(take: Take) -> None:
        take(a, 0, 0, size, mask_of(predicate.read(BOOL)))
        take(b, 0, 0, size, ~mask_of(predicate.read(BOOL)))

    _routed(form, execute, [target], size, route)


def shuffle(form: Form, execute: Execute) -> None:
    mode, (targets, a, b, c, _), warp = form.choice(SHUFFLES), form.operands(), form.warp
    sources, spare, masks = (
        on_stack(shuffle_sources(mode, b, c)[0].to(S64)),
        WarpShadows(warp.extra).spare,
        masks_of(warp),
    )
    for place in span(0, 4):
        present, found = masks[byte_of(a, place)].to(S64) if a.bits else as_value(0), Variable(0)
        to, of = notes_at(warp, spare + place), notes_at(warp, byte_of(a, place))
        for lane in each_lane(select(present == 0, 0, form.mask)):
            source = sources[lane]
            found.now |= (present >> source & 1) << lane
            to.shadows[lane], to.checks[lane] = of.shadows[source], of.checks[source]
        masks[spare + place] = found.now
    execute()
    for target in targets.items():
        clear(form, target)
    if targets.items()[0].bits:
        copy_notes(warp, byte_of(targets.items()[0]), spare, 4, form.mask)


def opaque(writes_first: bool, form: Form, execute: Execute) -> None:
    """Any other instruction: its results are taken as they come, and its operands' notes are lost."""
    operands = form.operands()
    sources = [x for operand in operands[writes_first:] for x in operand.leaves]
    note_loss(form.warp, noted_lanes(form, sources))
    for predicate in (x for x in sources if x.bits == 1):
        note_flip(form.warp, form.mask & flipped(form, predicate))
    execute()
    for target in operands[0].leaves if writes_first else ():
        clear(form, target)
