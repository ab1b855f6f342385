"""One form of an instruction, while its handler is written: its modifiers, its operands, and its warp."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from zeroulp.simulator.ptx import syntax
from zeroulp.simulator.ptx.faults import checked
from zeroulp.simulator.ptx.jit.control import give, when
from zeroulp.simulator.ptx.jit.records import Pointer
from zeroulp.simulator.ptx.jit.values import (
    BOOL,
    F32,
    F64,
    U32,
    Number,
    Type,
    Value,
    as_value,
    flags_of,
    reduced,
    select,
)
from zeroulp.simulator.ptx.memory import Space, finder, locator, require_aligned
from zeroulp.simulator.ptx.operands import FormError, Frame, Operand
from zeroulp.simulator.ptx.state import Step

_T = TypeVar("_T")

TYPES: dict[str, Type] = {
    "pred": BOOL,
    **{
        f"{kind}{bits}": Type("s" if kind == "s" else "u", bits) for kind in "bus" for bits in (8, 16, 32, 64)
    },
    "f32": F32,
    "f64": F64,
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), Type("u", 16)),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32", "u16x2", "s16x2"), U32),
}
"""How a register holds each of PTX's types. A narrow float stays a code."""
BITS = ("b16", "b32", "b64")
INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
HALVES = ("f16", "bf16", "f16x2", "bf16x2")
FLOATS = ("f32", "f64", *HALVES)
SCOPES = ("cta", "cluster", "gpu", "sys")
_SPACES: dict[str, Space] = {
    **dict.fromkeys(("global", "const", "param", "param::entry", "param::func"), "global"),
    **dict.fromkeys(("shared", "shared::cta", "shared::cluster"), "shared"),
    "local": "local",
}


class Form:
    """A definition takes each modifier that it understands. One that is left makes the form unknown."""

    def __init__(
        self, modifiers: Sequence[str], shapes: Sequence[syntax.Operand], frame: Frame, arch: str
    ) -> None:
        self.modifiers, self.frame, self.arch = list(modifiers), frame, arch
        self.warp, self.mask = frame.warp, frame.mask
        numbers = itertools.count()
        self._operands = [Operand(frame, shape, numbers) for shape in shapes]
        self.is_ordered = False
        """Other blocks can see when it happens."""

    def option(self, names: Collection[str], default: _T) -> str | _T:
        """The first of its modifiers that is one of these."""
        found = next((name for name in self.modifiers if name in names), None)
        if found is None:
            return default
        self.modifiers.remove(found)
        return found

    def choice(self, names: Collection[str]) -> str:
        if (found := self.option(names, None)) is None:
            raise FormError(f"it is modelled only with .{', .'.join(names)}")
        return found

    def flag(self, name: str) -> bool:
        return self.option([name], None) is not None

    def ignore(self, *names: str) -> None:
        """Modifiers that change no result."""
        self.modifiers = [name for name in self.modifiers if name not in names]

    def ignore_cache_hints(self) -> int:
        """Gives the count of operands that come with them."""
        count = int(self.flag("L2::cache_hint"))
        self.modifiers = [name for name in self.modifiers if not name.startswith(("L1::", "L2::"))]
        return count

    def type(self, names: Collection[str]) -> Type:
        return TYPES[self.choice(names)]

    def space(self) -> Space:
        name = self.option(_SPACES, "")
        # A function's own parameters lie in local memory, and their addresses say so.
        return "generic" if not name or name.startswith("param") else _SPACES[name]

    def operands(self, *counts: int) -> list[Operand]:
        """There must be one of these counts of them, if any is given."""
        if counts and len(self._operands) not in counts:
            raise FormError(f"it has {len(self._operands)} operands, not {' or '.join(map(str, counts))}")
        return self._operands

    def apply(self, function: Callable[..., Value], *types: Type) -> None:
        """The first operand becomes a function of the others, which are read as these types."""
        target, *sources = self.operands(len(types) + 1)
        target.write(function(*(x.read(type) for x, type in zip(sources, types, strict=True))))

    def locate(
        self, space: Space, addresses: Value, size: Number, *, writes: bool, mask: Value | None = None
    ) -> Pointer:
        """The host's address for each lane that executes. They last until the next call."""
        self.warp.addresses.lanes = addresses
        checked(locator(space)(self.warp, self.mask if mask is None else mask, size, int(writes)))
        return self.warp.addresses

    def locate_one(
        self, space: Space, lane: Value, address: Value, size: Number, *, writes: bool, alignment: int = 0
    ) -> Value:
        """The host's address for one lane's. By default it must be aligned to the size."""
        require_aligned(self.warp, lane, address, alignment or size)
        return checked(finder(space)(self.warp, lane, address, size, int(writes)))

    def converge(self, members: Number = -1) -> None:
        """Wait until the lanes that any of these masks names are all here, or have exited."""
        warp, members = self.warp, as_value(members)
        with when(warp.active != warp.live):
            wanted = reduced("or", select(flags_of(self.mask), members.to(U32), 0))
            with when(wanted & warp.live & ~warp.active):
                warp.parked |= warp.active
                give(Step.RETRY)

    def take_turn(self) -> None:
        """Wait until no other cluster runs. The turns have a seeded order, so a run repeats."""
        self.is_ordered, cluster = True, self.warp.cluster
        with when(cluster.has_turn == 0):
            cluster.wants_turn += 1
            self.warp.dozing |= self.warp.active
            give(Step.RETRY)
        cluster.last_ordered = cluster.instructions

    def poll(self, step: Step = Step.REGROUP) -> None:
        """End the instruction, and let the other threads run: it may be waiting for one."""
        self.warp.dozing |= self.warp.active
        self.warp.polled = 1
        self.warp.cluster.polls += 1
        give(step)


class Definition(NamedTuple):
    name: str
    """The opcode, with any modifiers that make it another instruction."""
    write: Callable[[Form], None]
    types: Collection[str] = ()
    """Of two with one name, the one serves that has the form's last type."""


def each(
    names: Iterable[str], write: Callable[[str, Form], None], types: Collection[str] = ()
) -> list[Definition]:
    """Definitions that share a function, which gets their name."""
    return [Definition(name, partial(write, name), types) for name in names]
