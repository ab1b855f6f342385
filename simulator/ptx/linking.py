"""A kernel as one run of statements: its calls inlined, and each of its variables given a place."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NoReturn

from zeroulp.simulator.ptx.syntax import (
    LABEL,
    Address,
    Function,
    Group,
    Module,
    Operand,
    PtxError,
    Register,
    Statement,
    Symbol,
    Variable,
)

MAX_STATEMENTS = 1_000_000
_MAX_CALL_DEPTH = 100
SYSTEM_CALLS = ("vprintf", "__assertfail")
"""They become the instructions `call.vprintf` and `call.__assertfail`."""


@dataclass
class Linked:
    module: Module
    entry: Function
    statements: list[Statement] = field(default_factory=list)
    variables: dict[str, Variable] = field(default_factory=dict)
    """Those of its functions. What a call passes in `.param` is `.local` here."""

    def refuse(self, statement: Statement, problem: str) -> NoReturn:
        raise PtxError(
            f"{self.entry.name:.80} cannot be simulated: {problem}, at {self.module.place(statement)}"
        )


def link(module: Module, name: str) -> Linked:
    entry = module.functions.get(name)
    if entry is None or not entry.is_entry or entry.body is None:
        known = ", ".join(x.name for x in module.functions.values() if x.is_entry) or "none"
        raise PtxError(f"the PTX has no kernel {name!r:.60}; it has {known:.300}")
    linked = Linked(module, entry)
    _Inliner(linked).add(entry, {}, "", ())
    linked.statements.append(Statement("exit", ()))
    return linked


def mapped(operand: Operand, change: Callable[[Operand], Operand]) -> Operand:
    """With each of its leaves changed."""
    if isinstance(operand, Group):
        return Group(tuple(map(change, operand.items)))
    if isinstance(operand, Address):
        return Address(
            change(operand.base), operand.offset, Group(tuple(map(change, operand.coordinates.items)))
        )
    return change(operand)


class _Inliner:
    def __init__(self, linked: Linked) -> None:
        self._linked, self._calls = linked, 0

    def add(
        self, function: Function, bound: Mapping[str, str], suffix: str, callers: tuple[str, ...]
    ) -> None:
        """`bound` has the caller's names for its parameters. Its own names all get the `suffix`."""
        linked, end = self._linked, Symbol(f"return{suffix}")
        for variable in function.variables:
            # A function's shared memory is one for all its calls, and so may its frame be: none is recursive.
            name, space = f"{variable.name}@{function.name}", variable.space.replace("param", "local")
            linked.variables[name] = replace(variable, name=name, space=space)
            bound = {**bound, variable.name: name}
        for statement in self._renamed(function, bound, suffix):
            opcode = statement.parts[0]
            if len(linked.statements) > MAX_STATEMENTS:
                linked.refuse(
                    statement, f"with its calls inlined it has over {MAX_STATEMENTS:,} instructions"
                )
            if opcode == "call":
                self._call(statement, (*callers, function.name))
            elif opcode == "ret":
                jump = statement._replace(opcode="bra", operands=(end,))
                linked.statements.append(statement._replace(opcode="exit") if function.is_entry else jump)
            else:
                linked.statements.append(statement)
        linked.statements.append(Statement(LABEL, (end,)))

    def _renamed(self, function: Function, bound: Mapping[str, str], suffix: str) -> Iterator[Statement]:
        body = function.body or []
        labels = {x.operands[0] for x in body if x.opcode == LABEL}

        def rename(x: Operand) -> Operand:
            if isinstance(x, Symbol):
                return Symbol(x.name + suffix if x in labels else bound.get(x.name, x.name), x.offset)
            return Register(x.name + suffix, x.bits, x.negated) if suffix and isinstance(x, Register) else x

        for statement in body:
            operands = (
                function.branch_tables.get(x.name, x) if isinstance(x, Symbol) else x
                for x in statement.operands
            )
            guard = statement.guard and replace(statement.guard, name=statement.guard.name + suffix)
            yield statement._replace(operands=tuple(mapped(x, rename) for x in operands), guard=guard)

    def _call(self, call: Statement, callers: tuple[str, ...]) -> None:
        linked = self._linked
        match call.operands:
            case (Group(results), Symbol(name), Group(arguments)):
                pass
            case (Group(results), Symbol(name)):
                arguments = ()
            case (Symbol(name), Group(arguments)):
                results = ()
            case (Symbol(name),):
                results = arguments = ()
            case _:
                linked.refuse(call, "calls through a pointer are not modelled")
        callee = linked.module.functions.get(name)
        if name in SYSTEM_CALLS:
            addresses = tuple(map(Address, (*results, *arguments)))
            linked.statements.append(call._replace(opcode=f"call.{name}", operands=addresses))
            return
        if callee is None or callee.body is None or callee.is_entry:
            linked.refuse(call, f"it calls {name:.60}, which the PTX does not define")
        if name in callers or len(callers) > _MAX_CALL_DEPTH:
            linked.refuse(call, f"{name:.60} calls itself, and recursion is not modelled")
        if (len(results), len(arguments)) != (len(callee.results), len(callee.parameters)):
            linked.refuse(call, f"the call does not fit the parameters of {name:.60}")
        self._inline(
            call,
            callee,
            [*zip((*callee.results, *callee.parameters), (*results, *arguments), strict=True)],
            callers,
        )

    def _inline(
        self,
        call: Statement,
        callee: Function,
        passed: list[tuple[Variable | Register, Operand]],
        callers: tuple[str, ...],
    ) -> None:
        self._calls += 1
        statements, suffix = self._linked.statements, f"@{self._calls}"
        after, bound, results = Symbol(f"after{suffix}"), {}, []

        def move(target: Operand, source: Operand, bits: int) -> Statement:
            return Statement(
                "mov.pred" if bits == 1 else f"mov.b{max(bits, 16)}", (target, source), None, *call[3:]
            )

        if call.guard:
            skip = replace(call.guard, negated=not call.guard.negated)
            statements.append(Statement("bra", (after,), skip, *call[3:]))
        for number, (formal, actual) in enumerate(passed):
            if isinstance(formal, Register):
                own = Register(formal.name + suffix, formal.bits)
                if number < len(callee.results):
                    results.append(move(actual, own, formal.bits))
                else:
                    statements.append(move(own, actual, formal.bits))
            elif isinstance(actual, Symbol):
                bound[formal.name] = actual.name
            else:
                self._linked.refuse(call, "a .param parameter must be passed in a .param variable")
        self.add(callee, bound, suffix, callers)
        statements += [*results, Statement(LABEL, (after,))]
