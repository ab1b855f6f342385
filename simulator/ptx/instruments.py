"""What watches a kernel as it runs, and changes none of its bits."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, Protocol

from zeroulp.simulator.ptx import syntax
from zeroulp.simulator.ptx.forms import Form
from zeroulp.simulator.ptx.instructions.table import Handler, definition_of, handler, own_modifiers
from zeroulp.simulator.ptx.jit.control import Variable, give, when
from zeroulp.simulator.ptx.jit.records import Pointer
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import S64, Value
from zeroulp.simulator.ptx.operands import Frame
from zeroulp.simulator.ptx.state import Step, Warp

if TYPE_CHECKING:
    from zeroulp.simulator.ptx.machine import Machine


class Execute(Protocol):
    def __call__(self, mask: Value | None = None) -> None:
        """Run the instruction itself, by default in all its lanes. If it is not done, the rule ends here."""


Rule = Callable[[Form, Execute], None]
"""What an instrument does round a form of an instruction. It is written as a definition is."""


class Rules(NamedTuple):
    """How an instrument changes a kernel's code. A kernel is assembled once for each."""

    rewritten: Callable[[Sequence[syntax.Statement]], list[syntax.Statement]]
    """It may add statements of its own, whose opcodes start with `WATCH`."""
    rule_for: Callable[[syntax.Statement], Rule | None]
    """The same object for the same form."""


WATCH = "watch."


class Instrument(Protocol):
    @property
    def rules(self) -> Rules: ...

    def watching(self, machine: "Machine") -> AbstractContextManager[None]:
        """Round one launch. It fills in the records' `extra` fields, and takes what it found afterwards."""


@cache
def watched_handler(rule: Rule, opcode: str, shapes: tuple[syntax.Operand, ...], arch: str) -> Handler:
    own = None if opcode.startswith(WATCH) else handler(opcode, shapes, arch)
    modifiers = own_modifiers(opcode, definition_of(opcode)) if own else opcode.split(".")[1:]

    def watch(warp: Warp, registers: Value, words: Value, all_lanes: Value) -> None:
        step = Variable(Step.NEXT)

        def execute(mask: Value | None = None) -> None:
            assert own
            step.now = own.routine(warp, registers, words, all_lanes if mask is None else mask)
            with when((step.now < 0) | (step.now == Step.RETRY)):
                give(step.now)

        rule(Form(modifiers, shapes, Frame(warp, registers, Pointer(words, S64), all_lanes), arch), execute)
        give(step.now)

    routine = Routine(watch)
    routine.write()
    return Handler(routine, bool(own and own.is_ordered))
