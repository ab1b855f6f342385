"""The records of a launch whose traffic is counted."""

from zeroulp.simulator.ptx.jit.records import Field, Link, Record, load
from zeroulp.simulator.ptx.jit.values import S64, Value
from zeroulp.simulator.ptx.state import Warp

BLOCK_SHIFT, SITE_SHIFT = 10, 40
"""A mark has a thread's number in its block, above that the block's in the grid, and then the site's."""


class Tally(Record):
    """Of one instruction."""

    wavefronts = Field()
    ideal_wavefronts = Field()
    sectors = Field()
    ideal_sectors = Field()


class Plane(Record):
    """A mark for each byte of a range of memory."""

    start = Field()
    end = Field()
    marks = Field()
    is_used = Field()


class LaunchTraffic(Record):
    numbers = Field()
    """The address of a word for each instruction: its number among those that access memory."""
    first_site = Field()
    """What its marks add to such a number."""
    planes = Link(lambda: Plane)
    plane_count = Field()


class BlockTraffic(Record):
    tallies = Link(lambda: Tally)
    last_plane = Link(lambda: Plane)


def access_number(warp: Warp) -> Value:
    return load(LaunchTraffic(warp.launch.extra).numbers + 8 * warp.pc, S64)


def tally_of(warp: Warp) -> Tally:
    return BlockTraffic(warp.block.extra).tallies[access_number(warp)]
