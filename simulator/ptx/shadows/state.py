"""The records of a launch that carries shadows."""

from zeroulp.simulator.ptx.jit.records import Field, Fields, Link, Record
from zeroulp.simulator.ptx.jit.values import F64, LANES, S32, U32
from zeroulp.simulator.ptx.state import Warp

CHECK_KEY = 0x7FBADBAD
"""A check is kept xor this, a NaN that nothing gives, so that fresh memory has no notes."""
MAX_INPUTS = 16
"""Of a value that may be a function of one of them."""


class Site(Record):
    """What is asked of one instruction, and what happened there."""

    keeps_rounding = Field()
    """Whether its own rounding error is put into the shadows."""
    has_constants = Field()
    constants = Fields(8, F64)
    """What its operands stand for, two elements each. NaN for one that is what it says."""
    functions = Fields(MAX_INPUTS, S32)
    """For each input, a bit for each true function that has fitted it so far."""
    is_struck_out = Field()
    """None has."""
    rounds = Field()
    """It gave a value that is not its shadow."""
    overflows = Field()
    """It gave an infinity whose shadow is finite."""
    flips = Field()
    """It took a decision that the shadows would have taken otherwise."""
    losses = Field()
    """It used a value that has a shadow in a way that no shadow can follow."""
    ran = Field()
    misfits = Field()
    """A function that it had applied has since failed to fit."""
    drops_fractions = Field()
    """It rounded a shadow to a whole number."""
    ties = Field()
    """It did so where float64's own noise decides which way."""
    close_calls = Field()
    """It compared shadows that differ only by that noise."""


class Plane(Record):
    """The notes on a range of memory: for each byte a shadow, and a check of the value that had it."""

    start = Field()
    end = Field()
    shadows = Field()
    checks = Field()
    is_used = Field()


class Notes(Record):
    """Those on one byte of a register, in each lane."""

    shadows = Fields(LANES, F64)
    checks = Fields(LANES, U32)


class LaunchShadows(Record):
    sites = Link(lambda: Site)
    planes = Link(lambda: Plane)
    plane_count = Field()
    keeps_fractions = Field()
    tie_shift = Field()
    shakes_functions = Field()
    keeps_overflows = Field()
    """These four as in `Setting`."""


SPARE_BYTES = 16
"""After the bytes of a warp's registers come so many more, to move notes through."""


class WarpShadows(Record):
    """A register's bytes have the numbers from its offset over 32 on."""

    masks = Field()
    """For each byte, the lanes that have a note. For a predicate, those in which the shadows would differ."""
    notes = Link(lambda: Notes)
    spare = Field()
    local = Link(lambda: Plane)


def site_of(warp: Warp) -> Site:
    return LaunchShadows(warp.launch.extra).sites[warp.pc]
