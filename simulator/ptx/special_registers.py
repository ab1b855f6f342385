"""The registers that tell a thread where it is."""

from collections.abc import Callable

from zeroulp.simulator.ptx.jit.control import Variable, when
from zeroulp.simulator.ptx.jit.values import LANES, U32, Value, by_lane, constant, lane_numbers
from zeroulp.simulator.ptx.state import SHARED_START, Warp

MULTIPROCESSORS = 132
"""An H100 SXM's."""
GRID_BARRIER = "%envreg1", "%envreg2"
"""The halves of the address that `grid.sync()` works on."""
_AXES = "xyz"


def _thread(warp: Warp, axis: int) -> Value:
    """Most blocks have one axis, so the slow divisions are left to the others."""
    sizes, number = warp.launch.block, Variable((warp.index * LANES).to(U32) + lane_numbers())
    with when(sizes[0] == warp.launch.threads):
        number.now = number.now if axis == 0 else 0
    with when(sizes[0] != warp.launch.threads):
        for earlier in range(axis):
            number.now //= sizes[earlier].to(U32)
        number.now %= sizes[axis].to(U32)
    return number.now


def _clock(warp: Warp) -> Value:
    """It counts instructions."""
    warp.cluster.instructions += 16
    return warp.cluster.instructions


_BY_AXIS: dict[str, Callable[[Warp, int], Value]] = {
    "tid": _thread,
    "ntid": lambda warp, axis: warp.launch.block[axis],
    "ctaid": lambda warp, axis: warp.block.id[axis],
    "nctaid": lambda warp, axis: warp.launch.grid[axis],
    "clusterid": lambda warp, axis: warp.block.id[axis] // warp.launch.cluster[axis],
    "nclusterid": lambda warp, axis: warp.launch.grid[axis] // warp.launch.cluster[axis],
    "cluster_ctaid": lambda warp, axis: warp.block.id[axis] % warp.launch.cluster[axis],
    "cluster_nctaid": lambda warp, axis: warp.launch.cluster[axis],
}
_LANE_MASKS: dict[str, Callable[[int], int]] = {
    "lanemask_eq": lambda lane: 1 << lane,
    "lanemask_lt": lambda lane: (1 << lane) - 1,
    "lanemask_le": lambda lane: (2 << lane) - 1,
    "lanemask_ge": lambda lane: (1 << LANES) - (1 << lane),
    "lanemask_gt": lambda lane: (1 << LANES) - (2 << lane),
}
_OTHERS: dict[str, Callable[[Warp], Value]] = {
    "laneid": lambda warp: lane_numbers(),
    "warpid": lambda warp: warp.index,
    "nwarpid": lambda warp: constant(64),
    "smid": lambda warp: (warp.cluster.index * warp.launch.blocks + warp.block.rank) % MULTIPROCESSORS,
    "nsmid": lambda warp: constant(MULTIPROCESSORS),
    "cluster_ctarank": lambda warp: warp.block.rank,
    "cluster_nctarank": lambda warp: warp.launch.blocks,
    "is_explicit_cluster": lambda warp: warp.launch.blocks > 1,
    "dynamic_smem_size": lambda warp: warp.launch.dynamic_shared_bytes,
    "total_smem_size": lambda warp: warp.launch.shared_end - SHARED_START,
    "envreg1": lambda warp: warp.launch.grid_barrier >> 32,
    "envreg2": lambda warp: warp.launch.grid_barrier,
    **dict.fromkeys(("clock", "clock64", "globaltimer", "globaltimer_lo"), _clock),
    **dict.fromkeys(("clock_hi", "globaltimer_hi"), lambda warp: _clock(warp) >> 32),
}


def special_register(name: str, warp: Warp) -> Value | None:
    """None if it is not modelled."""
    stem, _, axis = name.removeprefix("%").partition(".")
    if stem in _BY_AXIS and axis in {*_AXES}:
        return _BY_AXIS[stem](warp, _AXES.index(axis))
    if stem in _LANE_MASKS and not axis:
        return by_lane([_LANE_MASKS[stem](lane) for lane in range(LANES)])
    return _OTHERS[stem](warp) if stem in _OTHERS and not axis else None
