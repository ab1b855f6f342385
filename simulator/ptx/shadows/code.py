"""A program's sites: what a run asks of each instruction, and what it learns there."""

from collections.abc import Iterator
from math import nan

import numpy as np

from zeroulp.simulator.formats import FORMATS
from zeroulp.simulator.ptx.forms import FLOATS, TYPES
from zeroulp.simulator.ptx.places import Place, places_of
from zeroulp.simulator.ptx.program import Program
from zeroulp.simulator.ptx.registers import written
from zeroulp.simulator.ptx.shadows.constants import Constant, float_of, meant_by, seeming_floats
from zeroulp.simulator.ptx.shadows.dataflow import Dataflow, last_type, only_moves, sources
from zeroulp.simulator.ptx.shadows.findings import Findings, Rounding, Setting
from zeroulp.simulator.ptx.shadows.polynomials import CANDIDATE, EVERY_FUNCTION, TERM
from zeroulp.simulator.ptx.shadows.state import Site
from zeroulp.simulator.ptx.syntax import Immediate, Register, Statement, leaves

_EXACT = ("mov", "selp", "min", "max", "abs", "neg", "copysign", "setp", "set", "ld", "st")
_TAKE_NO_CONSTANT = ("ld", "st", "atom", "red", "mma", "wgmma")
_ADDEND = 3
_BEND = 2.0**-16
"""At its worst argument, that moves one of libdevice's polynomials by far more than it is off anywhere."""
_ASKED_OR_LEARNT = (
    "keeps_rounding",
    "rounds",
    "overflows",
    "flips",
    "losses",
    "ran",
    "misfits",
    "drops_fractions",
    "ties",
    "close_calls",
)


def _rounded_to(statement: Statement) -> str | None:
    if statement.opcode == CANDIDATE:
        return "f32"
    name, *modifiers = statement.parts
    to = next((part.removesuffix("x2") for part in modifiers if part in TYPES), "")
    is_widening = name == "cvt" and not any(part.startswith("r") for part in modifiers)
    is_float = to in (*FORMATS, "tf32", "f64") and to[0] not in "us"
    return to if (is_float or name == "cvt") and name not in _EXACT and not is_widening else None


def _long_constants(statement: Statement) -> Iterator[tuple[int, Constant]]:
    """Each with its place in `Site.constants`."""
    type = last_type(statement)
    if type not in FLOATS or type == "f64" or statement.parts[0] in _TAKE_NO_CONSTANT:
        return
    operands = [leaf for operand in statement.operands for leaf in leaves(operand)]
    for number, x in enumerate(operands[: _ADDEND + 1]):
        if isinstance(x, Immediate):
            for element in range(1 + type.endswith("x2")):
                value = float_of(x.code, x.float_bits, type, element)
                if (constant := Constant(value, type.removesuffix("x2"), x.unrounded)).is_long:
                    yield 2 * number + element, constant


def _stored_constants(flow: Dataflow, store: Statement) -> Iterator[tuple[int, Constant]]:
    """Those that come to a store as plain bits, so with no shadow. Each with the statement that has it."""
    makers = [maker for x in leaves(store.operands[1]) if isinstance(x, Register) for maker in flow.makers[x]]
    for number in makers:
        maker = flow.statements[number]
        if only_moves(maker) and last_type(maker) not in FLOATS:
            makers += {x for source in sources(maker) for x in flow.makers[source]}.difference(makers)
            for x in maker.operands[1:]:
                if isinstance(x, Immediate):
                    yield from ((number, y) for y in seeming_floats(x.code, TYPES[last_type(maker)].bits))


class Code:
    """It lasts from run to run, so that a function that was struck out stays so."""

    def __init__(self, program: Program) -> None:
        self.program, self._flow, statements = program, Dataflow(program.statements), program.statements
        self._places = places_of(program.linked.module, statements, program.linked.entry.name)
        self._roundings = {
            pc: Rounding(self._places[pc], to) for pc, x in enumerate(statements) if (to := _rounded_to(x))
        }
        self._polynomials: dict[object, list[int]] = {}
        for pc, statement in enumerate(statements):
            if statement.opcode == TERM:
                self._polynomials.setdefault(statement.operands, []).append(pc + 1)
        self._constants = [
            (pc, *found)
            for pc, statement in enumerate(statements)
            if statements[pc - 1].opcode != TERM and any(self._flow.users[x] for x in written(statement))
            for found in _long_constants(statement)
        ]
        self._stored_constants = {
            constant: self._places[pc]
            for statement in statements
            if statement.parts[0] == "st"
            for pc, constant in _stored_constants(self._flow, statement)
        }
        self._candidates = [pc for pc, x in enumerate(statements) if x.opcode == CANDIDATE]
        self._replaced = set[int]()
        self.sites = np.zeros(len(statements), np.dtype(Site.host_type))
        self.sites["functions"] = EVERY_FUNCTION

    def _last_coefficient(self, steps: list[int]) -> tuple[int, Constant] | None:
        for pc in reversed(steps):
            addend = self.program.statements[pc].operands[_ADDEND]
            if isinstance(addend, Immediate) and (value := float_of(addend.code, addend.float_bits, "f32")):
                return pc, Constant(value, "f32")
        return None

    def prepare(self, setting: Setting) -> None:
        sites, replaced = self.sites, self._replaced if setting.bends_replaced else set()
        for name in _ASKED_OR_LEARNT:
            sites[name] = 0
        sites["constants"] = nan
        sites["keeps_rounding"][[pc for pc, x in self._roundings.items() if x == setting.kept]] = 1
        for pc, place, constant in self._constants:
            sites["constants"][pc, place] = setting.value_of(constant, meant_by(constant))
        for pc, constant in filter(None, map(self._last_coefficient, self._polynomials.values())):
            if constant == setting.bent or pc in replaced:
                sites["constants"][pc, 2 * _ADDEND] = constant.value * (1 + _BEND)
        sites["has_constants"] = ~np.isnan(sites["constants"]).all(axis=1)

    def _inside(self, candidate: int) -> set[int]:
        """The statements that a true function stands in for: those between its input and its result."""
        result, *inputs = self.program.statements[candidate].operands
        fitting = zip(inputs, self.sites["functions"][candidate], strict=True)
        given = next(x for x, functions in fitting if functions and x != result)
        assert isinstance(given, Register)
        inside = self._flow.between(given, candidate)
        # Branches and local memory leave no trace in the registers' dataflow.
        lines = {self._places[pc] for pc in inside}
        stretch = range(min(inside, default=candidate), max([candidate, *inside]))
        ends = [
            pc
            for pc in stretch
            if self._places[pc] in lines and self.program.statements[pc - 1].opcode != TERM
        ]
        return inside | {*ends}

    def gather(self, found: Findings) -> None:
        sites, places = self.sites, self._places
        applied = [pc for pc in self._candidates if sites["ran"][pc] and not sites["is_struck_out"][pc]]
        replaced = set[int]().union(*map(self._inside, applied))
        self._replaced |= replaced
        reductions = {places[steps[0]] for steps in self._polynomials.values()}

        def where(name: str) -> dict[Place, None]:
            return dict.fromkeys(places[pc] for pc in np.flatnonzero(sites[name]) if pc not in replaced)

        found.has_misfits |= bool(sites["misfits"].any())
        found.roundings |= dict.fromkeys(x for pc, x in self._roundings.items() if sites["rounds"][pc])
        found.overflows |= dict.fromkeys(places[pc] for pc in np.flatnonzero(sites["overflows"]))
        found.stored_constants |= self._stored_constants
        found.close_calls |= where("close_calls")
        found.flips |= where("flips")
        found.losses |= where("losses")
        # On a polynomial's line, a rounding to a whole number only reduces the range.
        found.quantisers |= dict.fromkeys(x for x in where("drops_fractions") if x not in reductions)
        found.ties |= dict.fromkeys(x for x in where("ties") if x not in reductions)
        found.functions |= dict.fromkeys(places[pc] for pc in applied)
        for steps in self._polynomials.values():
            if sites["ran"][steps[-1] - 1] and steps[-1] not in replaced:
                if last := self._last_coefficient(steps):
                    found.polynomials.setdefault(last[1], places[last[0]])
                else:
                    found.losses[places[steps[-1]]] = None
        for pc, _, constant in self._constants:
            if pc not in replaced:
                found.constants.setdefault(constant, places[pc])
