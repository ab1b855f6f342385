"""Tensor maps: how a kernel edits one, and where each part of a box lies."""

from collections.abc import Iterator

from zeroulp.simulator.ptx.faults import Rule, checked, fail
from zeroulp.simulator.ptx.forms import SCOPES, Definition, Form
from zeroulp.simulator.ptx.jit.control import Variable, each_lane, first_lane, give, span, when
from zeroulp.simulator.ptx.jit.records import copy_bytes
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import S64, Value, clip, maximum, minimum, select
from zeroulp.simulator.ptx.memory import find_global, find_shared, require_aligned
from zeroulp.simulator.ptx.state import TensorMap, Transfer, Warp

MAP_BYTES = 128
ELEMENT_TYPES = {
    0: "u8",
    1: "u16",
    2: "u32",
    3: "s32",
    4: "u64",
    5: "s64",
    6: "f16",
    7: "f32",
    8: "f32",
    9: "f64",
    10: "bf16",
}
"""As `tensormap.replace` numbers them. The second f32 flushes in a reduction, and 11 and 12 are tf32."""
_SIZES = sum(int(name.lstrip("usfb")) // 8 << 4 * number for number, name in ELEMENT_TYPES.items())
_LISTS = {"box_dim": "box", "global_dim": "sizes", "global_stride": "strides", "element_stride": "steps"}
_FIELDS = {
    "global_address": "base",
    "rank": "last_axis",
    "elemtype": "element_type",
    "interleave_layout": "interleave",
    "swizzle_mode": "swizzle",
    "fill_mode": "fills_with_nan",
}


def element_size(map: TensorMap) -> Value:
    return _SIZES >> 4 * minimum(map.element_type, 15) & 15


def copy_map(target: TensorMap, source: Value) -> None:
    copy_bytes(target.address, source, TensorMap.size)


def _steps_along(map: TensorMap, axis: int) -> Value:
    """How many elements a box has."""
    step = maximum(map.steps[axis].to(S64), 1) if axis else 1
    return select(axis <= map.last_axis, (map.box[axis].to(S64) + step - 1) // step, 1)


@Routine
def box_bytes(warp: Warp, lane: Value, map: TensorMap, axes: Value) -> None:
    """Gives the size of a box in shared memory, once the map is checked."""
    row = _steps_along(map, 0) * element_size(map)
    with when((map.element_type == 11) | (map.element_type == 12)):
        fail(warp, Rule.UNMEASURED_MAP, lane)
    is_valid = (
        (map.last_axis == axes - 1) & (row > 0) & (row % 16 == 0) & (map.swizzle < 4) & (map.interleave < 3)
    )
    size = row
    for axis in range(5):
        is_valid &= (_steps_along(map, axis) > 0) & (_steps_along(map, axis) <= 256)
        size *= _steps_along(map, axis) if axis else 1
    with when(~is_valid):
        fail(warp, Rule.TENSOR_MAP, lane)
    with when((map.interleave != 0) | (map.swizzle != 0) & (row != 16 << map.swizzle)):
        fail(warp, Rule.UNMEASURED_MAP, lane)
    require_aligned(warp, lane, map.base, 16)
    for axis in range(4):
        require_aligned(warp, lane, select(axis < map.last_axis, map.strides[axis], 0), 16)
    give(size)


def swizzled(address: Value, chunks: Value) -> Value:
    """With its 16-byte chunk moved by its row of 128 bytes, among so many chunks."""
    return address ^ (address >> 7 & chunks - 1) << 4


def box_chunks(transfer: Transfer, *, writes: bool) -> Iterator[tuple[Value, Value, Value]]:
    """For each 16 bytes of a box: their shared and global places, and how many lie in the tensor."""
    map, warp, lane = transfer.map, transfer.warp, first_lane(transfer.lanes)
    row_bytes, first = _steps_along(map, 0) * element_size(map), transfer.coordinates[0] * element_size(map)
    require_aligned(warp, lane, first, 16)
    end = map.sizes[0].to(S64) * element_size(map)
    if writes:  # measured: a store goes past a ragged row, to the end of its 16 bytes
        end = end + 15 & -16
    start, stop = maximum(first, 0), minimum(first + row_bytes, end)
    for row in span(0, transfer.length // row_bytes):
        address, is_inside, rest = map.base + start, start < stop, row
        for axis in range(1, 5):
            at = transfer.coordinates[axis] + rest % _steps_along(map, axis) * maximum(map.steps[axis], 1)
            is_inside &= (axis > map.last_axis) | (at >= 0) & (at < map.sizes[axis])
            address, rest = address + at * map.strides[axis - 1], rest // _steps_along(map, axis)
        host = Variable(0)
        with when(is_inside):
            host.now = checked(find_global(warp, lane, address, stop - start, int(writes)))
        for column in span(0, row_bytes, 16):
            offset = swizzled(transfer.target + row * row_bytes + column, 1 << map.swizzle)
            size = select(is_inside & (first + column >= 0), clip(stop - first - column, 0, 16), 0)
            yield transfer.block.shared + offset, host.now + first + column - start, size


def _replace(form: Form) -> None:
    form.ignore("tile", "b1024")
    name, space, type = form.choice((*_LISTS, *_FIELDS)), form.space(), form.type(("b32", "b64"))
    address, *axis, new = form.operands(3 if name in _LISTS else 2)
    hosts = form.locate(space, address.address(), MAP_BYTES, writes=True)
    for lane in each_lane(form.mask):
        map, value = TensorMap(hosts[lane]), new.read_lane(type, lane)
        if axis:
            getattr(map, _LISTS[name])[clip(axis[0].constant, 0, 3 if name == "global_stride" else 4)] = value
        else:
            setattr(map, _FIELDS[name], value)


def _publish(form: Form) -> None:
    form.ignore("global", "shared::cta", "tensormap::generic", "release", "sync", "aligned", *SCOPES)
    (target, source, _), lane, warp = form.operands(3), first_lane(form.mask), form.warp
    form.converge()
    copy_bytes(
        checked(find_global(warp, lane, target.address()[lane], MAP_BYTES, 1)),
        checked(find_shared(warp, lane, source.address()[lane], MAP_BYTES)),
        MAP_BYTES,
    )


TABLE = [Definition("tensormap.replace", _replace), Definition("tensormap.cp_fenceproxy", _publish)]
