"""Notes on their way through memory. An asynchronous copy moves them at once, as only a race can tell."""

from collections.abc import Iterator

from zeroulp.simulator.ptx.faults import checked
from zeroulp.simulator.ptx.forms import TYPES, Form
from zeroulp.simulator.ptx.instructions.loads import vector_length
from zeroulp.simulator.ptx.instructions.tensor_maps import box_chunks
from zeroulp.simulator.ptx.instruments import Execute
from zeroulp.simulator.ptx.jit.control import Loop, Variable, each_lane, first_lane, give, span, when
from zeroulp.simulator.ptx.jit.records import Pointer, copy_bytes, fill_bytes, on_stack
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import F64, S64, U32, Value, constant, lane_numbers, mask_of, select
from zeroulp.simulator.ptx.operands import Operand
from zeroulp.simulator.ptx.shadows.notes import (
    byte_of,
    clear,
    masks_of,
    note_loss,
    noted_lanes,
    notes_at,
)
from zeroulp.simulator.ptx.shadows.state import LaunchShadows, Plane, WarpShadows
from zeroulp.simulator.ptx.state import COPY_QUEUE, TRANSFER_QUEUE, Transfer, Warp
from zeroulp.simulator.ptx.store_order import staying_lane


@Routine
def _plane_of(warp: Warp, host: Value) -> None:
    """Gives its address. Every byte that a kernel can reach has one."""
    launch = LaunchShadows(warp.launch.extra)

    def try_plane(plane: Plane) -> None:
        with when((host >= plane.start) & (host < plane.end)):
            give(plane.address)

    for rank in span(0, warp.launch.blocks):
        try_plane(Plane(warp.cluster.blocks[rank].extra))
    for number in span(0, launch.plane_count):
        try_plane(launch.planes[number])
    give(WarpShadows(warp.extra).local.address)


def _at(plane: Plane, host: Value) -> tuple[Pointer, Pointer]:
    """The shadows and the checks from a byte on."""
    return Pointer(plane.shadows + 8 * (host - plane.start), F64), Pointer(
        plane.checks + 4 * (host - plane.start), U32
    )


def _by_plane(warp: Warp, hosts: Pointer, mask: Value) -> Iterator[tuple[Plane, Value]]:
    left = Variable(mask)
    with Loop() as loop:
        loop.end_if(left.now == 0)
        plane = Plane(_plane_of(warp, hosts[first_lane(left.now)]))
        lanes = left.now & (
            mask_of((hosts.lanes >= plane.start) & (hosts.lanes < plane.end)) | 1 << first_lane(left.now)
        )
        left.now &= ~lanes
        yield plane, lanes


@Routine
def load_notes(warp: Warp, byte: Value, size: Value, addresses: Value, offset: Value, mask: Value) -> None:
    """To so many bytes of a register, from each lane's host address plus the offset."""
    hosts, masks = Pointer(addresses, S64), masks_of(warp)
    for place in span(0, size):
        masks[byte + place] &= ~mask
    for plane, lanes in _by_plane(warp, hosts, mask):
        shadows, checks = _at(plane, offset)
        for place in span(0, select(plane.is_used == 0, 0, size)):
            notes, found = notes_at(warp, byte + place), Variable(0)
            for lane in each_lane(lanes):
                with when(check := checks[hosts[lane] + place]):
                    notes.shadows[lane], notes.checks[lane] = shadows[hosts[lane] + place], check
                    found.now |= 1 << lane
            masks[byte + place] |= found.now


@Routine
def store_notes(warp: Warp, byte: Value, size: Value, addresses: Value, offset: Value, mask: Value) -> None:
    """The other way. Memory that never had a note is left untouched, so that it takes no room."""
    hosts = Pointer(addresses, S64)
    for plane, lanes in _by_plane(warp, hosts, mask):
        shadows, checks = _at(plane, offset)
        for place in span(0, size):
            notes, noted = notes_at(warp, byte + place), masks_of(warp)[byte + place].to(S64) & lanes
            for lane in each_lane(select(plane.is_used == 0, 0, lanes & ~noted)):
                checks[hosts[lane] + place] = 0
            with when((noted != 0) & (plane.is_used == 0)):
                plane.is_used = 1
            for lane in each_lane(noted):
                shadows[hosts[lane] + place], checks[hosts[lane] + place] = (
                    notes.shadows[lane],
                    notes.checks[lane],
                )


@Routine
def _copy_between(warp: Warp, target: Value, source: Value, size: Value, room: Value) -> None:
    """The notes of so many bytes. The rest of the target's room gets none."""
    to = Plane(_plane_of(warp, target))
    shadows, checks = _at(to, target)
    with when(to.is_used):
        fill_bytes(checks.address, 0, 4 * room)
    with when(size > 0), when((of := Plane(_plane_of(warp, source))).is_used):
        to.is_used, (source_shadows, source_checks) = 1, _at(of, source)
        copy_bytes(shadows.address, source_shadows.address, 8 * size)
        copy_bytes(checks.address, source_checks.address, 4 * size)


def host_addresses(form: Form, address: Operand, size: int, mask: Value | None = None) -> Pointer:
    note_loss(form.warp, noted_lanes(form, address.leaves))
    return on_stack(form.locate(form.space(), address.address(), size, writes=False, mask=mask).lanes)


def store_from(
    form: Form, source: Operand, place: int, size: int, hosts: Pointer, offset: int, mask: Value
) -> None:
    """The guard's slot, which stands for a constant, has only four bytes."""
    for first in range(0, size, 4):
        store_notes(
            form.warp, byte_of(source, place + first), min(size, 4), hosts.address, offset + first, mask
        )


def load_rule(form: Form, execute: Execute) -> None:
    size, count, (targets, address, *_) = form.type(TYPES).size, vector_length(form), form.operands()
    hosts = host_addresses(form, address, size * count)
    execute()
    for number, target in enumerate(targets.items()):
        clear(form, target)
        if target.bits:
            load_notes(form.warp, byte_of(target), size, hosts.address, number * size, form.mask)


@Routine
def _staying_lanes(addresses: Value, mask: Value, size: Value) -> None:
    """Without those whose values another lane of the same store overwrites."""
    hosts, found = Pointer(addresses, S64), Variable(0)
    for lane in each_lane(mask):
        found.now |= 1 << staying_lane(mask & mask_of(hosts.lanes == hosts[lane]), size)
    give(found.now)


def store_rule(form: Form, execute: Execute) -> None:
    size, count, (address, sources, *_) = form.type(TYPES).size, vector_length(form), form.operands()
    hosts = host_addresses(form, address, size * count)
    execute()
    staying = _staying_lanes(hosts.address, form.mask, size * count)
    for number, source in enumerate(sources.items()):
        store_from(form, source, 0, size, hosts, number * size, staying)


def fragment_rule(loads: bool, form: Form, execute: Execute) -> None:
    """`ldmatrix` or `stmatrix`, as two accesses of 16 bits by each lane for each matrix."""
    registers, address = form.operands() if loads else reversed(form.operands())
    form.converge()
    rows = host_addresses(form, address, 16, constant((1 << 8 * len(registers.items())) - 1))
    execute()
    lane, transposes = lane_numbers().to(S64), form.flag("trans")
    for number, register in enumerate(registers.items()):
        for half in (0, 1):
            across, down = 2 * (lane & 3) + half, lane >> 2
            row, column = (across, down) if transposes else (down, across)
            hosts = on_stack(rows[8 * number + row] + 2 * column)
            if register.bits or not loads:
                (load_notes if loads else store_notes)(
                    form.warp, byte_of(register, 2 * half), 2, hosts.address, 0, form.mask
                )


def copy_rule(form: Form, execute: Execute) -> None:
    execute()
    copy = form.warp.copies[(form.warp.copy_queue.tail - 1) % COPY_QUEUE]
    for lane in each_lane(form.mask):
        _copy_between(form.warp, copy.targets[lane], copy.sources[lane], copy.source_sizes[lane], copy.length)


@Routine
def _copy_box(transfer: Transfer, loads: Value) -> None:
    for shared, whole, size in box_chunks(transfer, writes=False):
        with when(loads):
            _copy_between(transfer.warp, shared, whole, size, 16)
        with when((loads == 0) & (size > 0)):
            _copy_between(transfer.warp, whole, shared, size, size)


def bulk_rule(is_box: bool, form: Form, execute: Execute) -> None:
    cluster, loads = form.warp.cluster, form.space() == "shared"
    first = cluster.transfer_queue.tail
    execute()
    for number in span(first, cluster.transfer_queue.tail):
        transfer = cluster.transfers[number % TRANSFER_QUEUE]
        if is_box:
            checked(_copy_box(transfer, int(loads)))
        else:
            _copy_between(form.warp, transfer.target, transfer.source, transfer.length, transfer.length)


def unfollowed_rule(form: Form, execute: Execute) -> None:
    """An instruction that changes memory in a way that no shadow follows."""
    execute()
    note_loss(form.warp, form.mask)
