"""Loads and stores, and the addresses of each space."""

from collections.abc import Callable

from zeroulp.simulator.ptx.forms import BITS, FLOATS, INTEGERS, SCOPES, Definition, Form, each
from zeroulp.simulator.ptx.jit.control import Variable, each_lane, first_lane, give, stack_room, when
from zeroulp.simulator.ptx.jit.records import Pointer, load, store
from zeroulp.simulator.ptx.jit.values import (
    ALL_LANES,
    LANES,
    U32,
    U64,
    Type,
    Value,
    constant,
    interleaved,
    lane_numbers,
    mask_of,
    reduced,
    select,
)
from zeroulp.simulator.ptx.memory import OFFSET_MASK, Space, tag_of
from zeroulp.simulator.ptx.state import LOCAL_WINDOW, RANK_SHIFT, SHARED_WINDOW, TAG_SHIFT
from zeroulp.simulator.ptx.store_order import each_storing_lane
from zeroulp.simulator.ptx.variables import PARAMETERS

_STORED = ("b8", "u8", "s8", *BITS, *INTEGERS, *FLOATS)
_VECTORS = {"v2": 2, "v4": 4, "v8": 8}
_CACHING = ("ca", "cg", "cs", "lu", "wb", "wt", "nc", "weak", "unified")
_WINDOWS = {"shared": SHARED_WINDOW, "local": LOCAL_WINDOW}


def vector_length(form: Form) -> int:
    return _VECTORS.get(form.option(_VECTORS, ""), 1)


def _is_strong(form: Form, space: Space, orders: tuple[str, ...]) -> bool:
    """Whether other threads may be meant to see it at once. In global memory it then waits for its turn."""
    is_strong = form.option((*orders, "relaxed", "volatile"), None) is not None
    form.ignore("mmio", *SCOPES, *_CACHING)
    if is_strong and space in ("generic", "global"):
        form.take_turn()
    return is_strong


def _lie_in_a_row(form: Form, hosts: Pointer, step: int) -> Value:
    """Whether all lanes execute, each so many bytes after the one before. Then they are served as one."""
    return form.mask & mask_of(hosts.lanes == hosts[0] + lane_numbers() * step) == ALL_LANES


def _tagger(form: Form) -> Callable[[Value], Value]:
    """A parameter's address loses its tag in a register of 32 bits. This gives it back."""
    if any(modifier.startswith("param") for modifier in form.modifiers):
        return lambda a: select(tag_of(a) == 0, a | PARAMETERS << TAG_SHIFT, a)
    return lambda a: a


def _load(name: str, form: Form) -> None:
    tagged = _tagger(form)
    space, type, count = form.space(), form.type(_STORED), vector_length(form)
    listed, address, *_ = form.operands(2 + form.ignore_cache_hints())
    is_strong, targets = _is_strong(form, space, ("acquire", "cv")), listed.items(count)

    def end() -> None:
        if is_strong:
            form.poll()
        give()

    if address.is_constant_address and space != "local":
        with when(tag_of(place := address.address()[0]) != LOCAL_WINDOW >> TAG_SHIFT):
            host = form.locate_one(space, first_lane(form.mask), place, count * type.size, writes=False)
            for number, target in enumerate(targets):
                target.write(load(host + number * type.size, type).spread())
            end()
    hosts = form.locate(space, tagged(address.address()), count * type.size, writes=False)
    with when(_lie_in_a_row(form, hosts, count * type.size)):
        row = load(hosts[0], type, count * LANES)
        for number, target in enumerate(targets):
            target.write(row.shuffled(range(number, count * LANES, count)))
        end()
    for lane in each_lane(form.mask):
        host = hosts[lane]
        for number, target in enumerate(targets):
            target.write_lane(lane, load(host + number * type.size, type))
    end()


def store_noting_change(host: Value, x: Value, changes: Variable) -> None:
    """A store that changes nothing is no progress: a thread may make it for ever while it waits."""
    differences = load(host, x.code.type, x.lanes) ^ x.code
    changes.now |= reduced("or", differences) if x.lanes > 1 else differences
    store(host, x)


def _store(form: Form) -> None:
    space, type, count = form.space(), form.type(_STORED), vector_length(form)
    address, sources, *_ = form.operands(2 + form.ignore_cache_hints())
    _is_strong(form, space, ("release",))
    hosts, changes = form.locate(space, address.address(), count * type.size, writes=True), Variable(0)
    rows = Pointer(stack_room(count * LANES * type.size), type)
    store(rows.address, interleaved([source.read(type) for source in sources.items(count)]))
    in_a_row = _lie_in_a_row(form, hosts, count * type.size)
    with when(in_a_row):
        store_noting_change(hosts[0], load(rows.address, type, count * LANES), changes)
    for lane in each_storing_lane(select(in_a_row, 0, form.mask), count * type.size):
        store_noting_change(hosts[lane], load(rows.address + lane * count * type.size, type, count), changes)
    if space != "local":
        form.warp.cluster.progress += changes.now != 0


def _convert_address(form: Form) -> None:
    tagged = _tagger(form)
    to_space, space, type = form.flag("to"), form.space(), form.type(("u32", "u64"))
    if space not in _WINDOWS:
        form.apply(tagged, type)
    else:
        form.apply(lambda a: a & 0xFFFFFFFF | (0 if to_space else _WINDOWS[space]), type)


def _is_in_space(form: Form) -> None:
    own_block_only = form.flag("shared::cta") or form.flag("shared")
    space = "shared" if own_block_only else form.space()

    def result(a: Value) -> Value:
        if space not in _WINDOWS:
            return tag_of(a) < SHARED_WINDOW >> TAG_SHIFT
        is_there = tag_of(a) == _WINDOWS[space] >> TAG_SHIFT
        return is_there & (_rank_of(form, a) == form.warp.block.rank) if own_block_only else is_there

    form.apply(result, U64)


def _rank_of(form: Form, address: Value) -> Value:
    rank = address.to(U32) >> RANK_SHIFT
    return select(rank == 0, form.warp.block.rank.to(U32), rank - 1)


def _cluster_address_type(form: Form) -> Type:
    form.ignore("shared::cluster")
    return form.type(("u32", "u64"))


def _map_address(form: Form) -> None:
    def result(a: Value, rank: Value) -> Value:
        return a & (OFFSET_MASK | -1 << 32) | rank + 1 << RANK_SHIFT

    form.apply(result, _cluster_address_type(form), U32)


def _no_effect(name: str, form: Form) -> None:
    """Hints to caches and to the scheduler."""
    form.modifiers.clear()


def _fence(name: str, form: Form) -> None:
    """Every store is seen at once here. But a kernel that fences for other blocks may also wait for them."""
    form.is_ordered = not {*form.modifiers} & {"proxy", "cta", "cluster"}
    form.modifiers.clear()


def _create_policy(form: Form) -> None:
    form.modifiers.clear()
    form.operands(1, 2, 3, 4)[0].write(constant(0, U64).spread())


TABLE = [
    *each(("ld", "ldu"), _load),
    Definition("st", _store),
    Definition("cvta", _convert_address),
    Definition("isspacep", _is_in_space),
    Definition("mapa", _map_address),
    Definition(
        "getctarank", lambda form: form.apply(lambda a: _rank_of(form, a), _cluster_address_type(form))
    ),
    *each(("fence", "membar"), _fence),
    *each(("prefetch", "prefetchu", "applypriority", "cp.async.bulk.prefetch"), _no_effect),
    *each(("setmaxnreg", "griddepcontrol", "pmevent"), _no_effect),
    Definition("createpolicy", _create_policy),
]
