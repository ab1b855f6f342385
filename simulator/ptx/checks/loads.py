"""The rules for loads, stores and atomics, with what the strong ones order."""

from functools import cache

from zeroulp.simulator.ptx.checks import clocks
from zeroulp.simulator.ptx.checks.accesses import keep_bytes, note_reads, note_writes
from zeroulp.simulator.ptx.checks.planes import by_plane
from zeroulp.simulator.ptx.checks.state import (
    AGENT_SHIFT,
    CHANNELS,
    CLUSTER_SHIFT,
    STRONG,
    Plane,
    WarpChecks,
    of_cluster,
    of_launch,
)
from zeroulp.simulator.ptx.faults import checked
from zeroulp.simulator.ptx.forms import TYPES, Form
from zeroulp.simulator.ptx.instructions.fragments import transposed
from zeroulp.simulator.ptx.instructions.loads import vector_length
from zeroulp.simulator.ptx.instruments import Execute
from zeroulp.simulator.ptx.jit.control import Variable, each_lane, first_lane, give, span, when
from zeroulp.simulator.ptx.jit.records import Pointer, store
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import (
    S64,
    U32,
    Value,
    constant,
    interleaved,
    mask_of,
    maximum,
    minimum,
    select,
)
from zeroulp.simulator.ptx.memory import Space, locator, tag_of
from zeroulp.simulator.ptx.operands import Operand
from zeroulp.simulator.ptx.state import SLOT_BYTES, Warp

_STRONG = ("relaxed", "volatile", "acquire", "release", "cv")


def _channels(warp: Warp, mask: Value) -> Value:
    """A bit for each that the access's addresses have. It is the same in every run."""
    hosts, found = of_cluster(warp).access.hosts, Variable(0)
    for lane in each_lane(mask):
        found.now |= 1 << (hosts[lane] >> 2 & CHANNELS - 1)
    return found.now


@Routine
def fence(warp: Warp, releases: Value, acquires: Value) -> None:
    """For the whole GPU. Within a cluster, flags are taken to need none."""
    clock = WarpChecks(warp.extra).clock
    with when(releases):
        clocks.release(warp, of_cluster(warp).flushed)
    with when(acquires):
        clocks.widen(clock.acquired, clock.seen)


@Routine
def _see_flags(warp: Warp, mask: Value) -> None:
    cluster, seen = of_cluster(warp), WarpChecks(warp.extra).clock.seen
    for channel in each_lane(_channels(warp, mask)):
        clocks.acquire(warp, clocks.clock_at(warp, cluster.channels, channel))
    for plane, lanes in by_plane(warp, cluster.access.hosts, mask):
        for lane in each_lane(select(plane.saved == 0, 0, lanes)):
            clocks.widen(seen, plane.horizons[cluster.access.hosts[lane] - plane.base >> 2])


@Routine
def _set_flags(warp: Warp, mask: Value) -> None:
    own, cluster = WarpChecks(warp.extra), of_cluster(warp)
    for plane, lanes in by_plane(warp, cluster.access.hosts, mask):
        with when(plane.saved):
            latest = Variable(own.clock.seen.epoch)
            for agent in span(0, of_launch(warp).agents):
                epoch = select(agent == own.number, own.epoch, own.clock.epochs[agent])
                released = clocks.released_by(warp, cluster.identity | agent << AGENT_SHIFT)
                released[0] = maximum(released[0], epoch)
                released[1] = maximum(released[1], minimum(epoch, cluster.flushed.epochs[agent]))
                latest.now = maximum(latest.now, epoch)
            senders = own.clock.seen.clusters | 1 << (cluster.identity >> CLUSTER_SHIFT & 31)
            for lane in each_lane(lanes):
                horizon = plane.horizons[cluster.access.hosts[lane] - plane.base >> 2]
                horizon.epoch, horizon.clusters = (
                    maximum(horizon.epoch, latest.now),
                    horizon.clusters | senders,
                )
    for channel in each_lane(_channels(warp, mask)):
        clocks.release(warp, clocks.clock_at(warp, cluster.channels, channel))


@cache
def _beginning(space: Space) -> Routine:
    def begin(warp: Warp, mask: Value, size: Value, writes: Value) -> None:
        """Make `warp.addresses` the hosts of a new access."""
        checked(locator(space)(warp, mask, size, writes))
        access = of_cluster(warp).access
        access.hosts.lanes, access.lane, access.skips_l1 = warp.addresses.lanes, -1, 0
        clocks.regroup(warp)

    return Routine(begin)


@Routine
def _only_reads_input(warp: Warp, mask: Value) -> None:
    """Whether `warp.addresses` all lie in one tensor of which nothing needs noting. Most loads end here."""
    launch, tag = of_launch(warp), tag_of(warp.addresses[first_lane(mask)])
    with when((tag == 0) | (tag >= warp.launch.segment_count)):
        give(0)
    plane = Plane(Pointer(launch.by_segment, S64)[tag])
    is_needed = plane.is_tracked | plane.marks | launch.is_probing | (plane.was_skipped == 0)
    give(is_needed | mask & mask_of(tag_of(warp.addresses.lanes) != tag) == 0)


@Routine
def _note_load(warp: Warp, mask: Value, size: Value, flags: Value) -> None:
    with when(of_launch(warp).varied):
        keep_bytes(warp, mask, size, 0)
    note_reads(warp, of_cluster(warp).access.hosts.address, mask, size, clocks.present(warp) | flags)


def _end_load(warp: Warp, size: int) -> None:
    with when(varied := of_cluster(warp).access.varied_lanes):
        keep_bytes(warp, varied, size, 1)


def _begin(form: Form, space: Space, address: Operand, size: int, mask: Value, *, writes: bool) -> None:
    form.warp.addresses.lanes = address.address()
    checked(_beginning(space)(form.warp, mask, size, int(writes)))


def _is_strong(form: Form, space: Space) -> bool:
    """If so, it waits for its turn here, so that it is noted only once."""
    if (is_strong := bool({*form.modifiers} & {*_STRONG})) and space in ("generic", "global"):
        form.take_turn()
    return is_strong


def _spans_gpu(form: Form, *orders: str) -> bool:
    return bool({*form.modifiers} & {*orders}) and not {*form.modifiers} & {"cta", "cluster"}


def load_rule(as_strong: bool | None, form: Form, execute: Execute) -> None:
    """A plain load serves `as_strong` if an atomic then checks what it read. None leaves it as written."""
    space, size, warp = form.space(), form.type(TYPES).size * vector_length(form), form.warp
    is_strong, address = _is_strong(form, space) and as_strong is not False, form.operands()[1]
    if space in ("generic", "global") and not is_strong:
        warp.addresses.lanes = address.address()
        with when(_only_reads_input(warp, form.mask)):
            execute()
            give()
    _begin(form, space, address, size, form.mask, writes=False)
    if is_strong:
        _see_flags(warp, form.mask)
    if is_strong or "cg" in form.modifiers:
        of_cluster(warp).access.skips_l1 = 1
    if _spans_gpu(form, "acquire"):
        fence(warp, 0, 1)
    _note_load(warp, form.mask, size, STRONG * (is_strong or bool(as_strong)))
    execute()
    _end_load(warp, size)


def store_rule(as_strong: bool | None, form: Form, execute: Execute) -> None:
    """A plain store serves `as_strong` if it comes right after a fence. None leaves it as written."""
    space, type, count, warp = form.space(), form.type(TYPES), vector_length(form), form.warp
    is_strong = (_is_strong(form, space) and as_strong is not False) or bool(as_strong)
    address, sources, *_ = form.operands()
    _begin(form, space, address, count * type.size, form.mask, writes=True)
    store(of_cluster(warp).access.values.address, interleaved([x.read(type) for x in sources.items()]))
    if _spans_gpu(form, "release"):
        fence(warp, 1, 0)
    note_writes(warp, form.mask, count * type.size, clocks.present(warp) | STRONG * is_strong, 0)
    if is_strong:
        _set_flags(warp, form.mask)
    execute()


def atomic_rule(gives_old: bool, form: Form, execute: Execute) -> None:
    space, size, warp = form.space(), form.type(TYPES).size * vector_length(form), form.warp
    if space != "shared":
        form.take_turn()
    _begin(form, space, form.operands()[gives_old], size, form.mask, writes=True)
    if gives_old:
        _see_flags(warp, form.mask)
    fence(warp, int(_spans_gpu(form, "release", "acq_rel")), int(_spans_gpu(form, "acquire", "acq_rel")))
    access, stamp = of_cluster(warp).access, clocks.present(warp) | STRONG
    access.skips_l1 = 1
    note_reads(warp, access.hosts.address, form.mask, size, stamp)
    note_writes(warp, form.mask, size, stamp, 1)
    _set_flags(warp, form.mask)
    execute()


def fence_rule(form: Form, execute: Execute) -> None:
    fence(form.warp, int("acquire" not in form.modifiers), int("release" not in form.modifiers))
    execute()


def fragment_rule(loads: bool, form: Form, execute: Execute) -> None:
    """`ldmatrix` or `stmatrix`: each of the first lanes gives the address of a row of 16 bytes."""
    (registers, address), warp = form.operands() if loads else reversed(form.operands()), form.warp
    form.converge()
    rows = constant((1 << 8 * len(registers.items())) - 1)
    _begin(form, form.space(), address, 16, rows, writes=not loads)
    if loads:
        _note_load(warp, rows, 16, 0)
        execute()
        _end_load(warp, 16)
        return
    for number, register in enumerate(registers.items()):
        x = transposed(register.read(U32)) if "trans" in form.modifiers else register.read(U32)
        store(of_cluster(warp).access.values.address + SLOT_BYTES * number, x)
    note_writes(warp, rows, 16, clocks.present(warp), 0)
    execute()
