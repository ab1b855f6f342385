"""Every instruction that the executor runs, and the handler of each form of one."""

from functools import cache
from typing import NamedTuple

from zeroulp.simulator.ptx import syntax
from zeroulp.simulator.ptx.forms import TYPES, Definition, Form
from zeroulp.simulator.ptx.instructions import (
    approximate,
    atomics,
    barriers,
    bitwise,
    bulk_copies,
    conversions,
    copies,
    doubts,
    floats,
    flow,
    fragments,
    integers,
    lanes,
    loads,
    mbarriers,
    mma,
    selection,
    tensor_maps,
    wgmma,
)
from zeroulp.simulator.ptx.jit.records import Pointer
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import S64, Value
from zeroulp.simulator.ptx.operands import FormError, Frame
from zeroulp.simulator.ptx.state import Warp

DEFINITIONS: list[Definition] = [
    *(
        integers.TABLE
        + bitwise.TABLE
        + floats.TABLE
        + approximate.TABLE
        + conversions.TABLE
        + selection.TABLE
    ),
    *(flow.TABLE + lanes.TABLE + barriers.TABLE + mbarriers.TABLE + doubts.TABLE),
    *(loads.TABLE + atomics.TABLE + copies.TABLE + bulk_copies.TABLE + tensor_maps.TABLE),
    *(fragments.TABLE + mma.TABLE + wgmma.TABLE),
]


class Handler(NamedTuple):
    routine: Routine
    is_ordered: bool


@cache
def definition_of(opcode: str) -> Definition:
    """The one whose name has the most of the opcode's parts."""
    first, *modifiers = opcode.split(".")
    last_type = next((name for name in reversed(modifiers) if name in TYPES), None)

    def fits(definition: Definition) -> bool:
        name, *needed = definition.name.split(".")
        return (
            name == first
            and {*needed} <= {*modifiers}
            and (not definition.types or last_type in definition.types)
        )

    if not (fitting := [*filter(fits, DEFINITIONS)]):
        raise FormError("this instruction is not modelled")
    return max(fitting, key=lambda definition: definition.name.count("."))


def own_modifiers(opcode: str, definition: Definition) -> list[str]:
    """Those that are no part of the definition's name."""
    return [name for name in opcode.split(".")[1:] if name not in definition.name.split(".")[1:]]


@cache
def handler(opcode: str, shapes: tuple[syntax.Operand, ...], arch: str) -> Handler:
    """It is written at once, which refuses a form that is not modelled, and compiled with the others."""
    definition, forms = definition_of(opcode), []
    modifiers = own_modifiers(opcode, definition)

    def execute(warp: Warp, registers: Value, words: Value, mask: Value) -> None:
        forms.append(form := Form(modifiers, shapes, Frame(warp, registers, Pointer(words, S64), mask), arch))
        definition.write(form)
        if form.modifiers:
            raise FormError(f"its modifier .{form.modifiers[0]:.40} is not modelled")

    routine = Routine(execute)
    routine.write()
    return Handler(routine, forms[0].is_ordered)
