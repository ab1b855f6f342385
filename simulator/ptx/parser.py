"""PTX text to records. Names in a function are resolved by scope, and come out unique within it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import TypeVar

from zeroulp.simulator.ptx.syntax import (
    LABEL,
    Address,
    Function,
    Group,
    Immediate,
    Module,
    Operand,
    Register,
    Sink,
    Source,
    Special,
    Statement,
    Symbol,
    Variable,
)
from zeroulp.simulator.ptx.tokens import END, Tokens

_T = TypeVar("_T")

MAX_VARIABLE_BYTES = 1 << 30
_MAX_DEPTH = 64
_BITS = {"pred": 1, "bf16": 16, "f16x2": 32, "bf16x2": 32, "b128": 128, "f16": 16, "f32": 32, "f64": 64}
_BITS |= {f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)}
_SPACES = ("reg", "param", "global", "const", "shared", "local")
_LINKAGE = (".visible", ".extern", ".weak", ".common")
_CALLER, _MOST_COMMENT = re.compile(r"@\[ ([^@\n]+?):(\d{1,9}):\d"), 4096
_NUMBERED = re.compile(r"(.*\D)(0|[1-9]\d{0,8})")


@dataclass
class _Scope:
    suffix: str
    names: dict[str, Operand] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For a declaration such as `%r<9>`, the count and the width."""
    labels: set[str] = field(default_factory=set)
    first_statement: int = 0


def parse(text: str) -> Module:
    return _Parser(Tokens(text)).module()


class _Parser:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens, self._scopes = tokens, list[_Scope]()
        self._scope_count, self._sources = 0, dict[tuple[int, ...], Source]()
        self._source: Source | None = None
        self._base_names: dict[str, int] = {}

    def module(self) -> Module:
        tokens, module = self._tokens, Module()
        if tokens.next != ".version":
            tokens.unexpected("'.version', with which PTX starts")
        while tokens.next is not END:
            if tokens.next in (".entry", ".func"):
                function = self._function()
                if function.body is not None or function.name not in module.functions:
                    module.functions[function.name] = function
            elif tokens.next.split(".")[1:2] in (["global"], ["const"], ["shared"]):
                module.variables += [x for x in self._declaration() if isinstance(x, Variable)]
            else:
                self._directive(module)
        paths = {path.rpartition("/")[2]: path for path in reversed(module.files.values())}
        module.files |= {number: paths.get(name, name) for name, number in self._base_names.items()}
        return module

    def _directive(self, module: Module) -> None:
        tokens = self._tokens
        if tokens.accept(".target"):
            module.target = tokens.name()
            tokens.skip_line()
        elif tokens.accept(".address_size"):
            if tokens.integer() != 64:
                tokens.fail("only 64-bit addresses are modelled; compile for a 64-bit machine")
        elif tokens.accept(".file"):
            number = tokens.integer()
            module.files[number] = tokens.take().strip('"')
            tokens.skip_line()
        elif tokens.accept(".version") or tokens.accept(".pragma"):
            tokens.skip_line()
        elif tokens.accept(".section"):
            tokens.skip_past("}")
        elif tokens.next in _LINKAGE:
            tokens.take()
        else:
            tokens.unexpected("a kernel, a function or a variable")

    def _listed(self, item: Callable[[], _T], end: str) -> list[_T]:
        if self._tokens.accept(end):
            return []
        items = [item()]
        while self._tokens.accept(","):
            items.append(item())
        self._tokens.expect(end)
        return items

    def _function(self) -> Function:
        tokens, is_entry = self._tokens, self._tokens.take() == ".entry"
        self._scopes, self._source = [_Scope("")], None
        results = self._parameters()
        function = Function(tokens.name(), is_entry, results, self._parameters(), {})
        while tokens.next.startswith("."):
            name, values = tokens.take()[1:], []
            if name == "pragma":
                tokens.skip_past(";")
            while tokens.next[0].isdigit() or tokens.accept(","):
                values.append(tokens.integer())
            function.attributes[name] = tuple(values)
        if not tokens.accept(";"):
            tokens.expect("{")
            function.body = []
            self._block(function, function.body)
        self._scopes = []
        return function

    def _parameters(self) -> list[Variable | Register]:
        return self._listed(lambda: self._declared(*self._kind()), ")") if self._tokens.accept("(") else []

    def _kind(self) -> tuple[str, str, int, int]:
        """The space, the type, the count of a vector and the alignment that start a declaration."""
        tokens, words, alignment = self._tokens, list[str](), 0
        while tokens.next.startswith("."):
            words += tokens.take().split(".")[1:]
            if words[-1] == "attribute":
                tokens.skip_past(")")
            elif words[-1] == "align":
                value = tokens.integer()
                alignment = alignment if "ptr" in words else value  # that of what a pointer points to
        types = [word for word in words if word in _BITS]
        if not words or words[0] not in _SPACES or len(types) != 1:
            tokens.fail(
                f"a declaration needs a space and a type that is modelled, not .{'.'.join(words):.60}"
            )
        if not 0 <= alignment <= 1 << 16 or alignment & alignment - 1:
            tokens.fail(f"an alignment of {alignment} is not a power of two up to 65536")
        return words[0], types[0], 2 if "v2" in words else 4 if "v4" in words else 1, alignment

    def _declaration(self) -> list[Variable | Register]:
        kind = self._kind()
        return self._listed(lambda: self._declared(*kind), ";")

    def _declared(self, space: str, type: str, vector: int, alignment: int) -> Variable | Register:
        tokens, name, bits = self._tokens, self._tokens.name(), _BITS[type]
        scope = self._scopes[-1] if self._scopes else _Scope("")
        if space == "reg":
            if vector > 1:
                tokens.fail("vector registers are not modelled; declare a register for each element")
            register = Register(name + scope.suffix, bits)
            if tokens.accept("<"):
                scope.ranges[name] = tokens.integer(), bits
                tokens.expect(">")
            else:
                scope.names[name] = register
            return register
        lengths = [vector]
        while tokens.accept("["):
            lengths.append(0 if tokens.next == "]" else tokens.integer())
            tokens.expect("]")
        initial = self._initial() if tokens.accept("=") else []
        size = max(prod(lengths), len(initial)) * (item_size := max(bits // 8, 1))
        if min(lengths) < 0 or size > MAX_VARIABLE_BYTES:
            tokens.fail(f"the size of {name:.60} must be from 0 to {MAX_VARIABLE_BYTES:,} bytes")
        unique = name + (scope.suffix or "#0") if self._scopes else name
        scope.names[name] = Symbol(unique)
        return Variable(unique, space, item_size, size, alignment or item_size * vector, type, tuple(initial))

    def _initial(self) -> list[Operand]:
        """The values in order, whatever their braces."""
        tokens, values, depth = self._tokens, list[Operand](), 0
        while True:
            while tokens.accept("{"):
                depth += 1
            is_generic = tokens.accept("generic") and tokens.accept("(")
            value = self._simple_operand()
            if is_generic:
                tokens.expect(")")
                value = replace(value, offset=self._offset()) if isinstance(value, Symbol) else value
            values.append(value)
            while depth and tokens.accept("}"):
                depth -= 1
            if not depth:
                return values
            tokens.expect(",")

    def _block(self, function: Function, body: list[Statement]) -> None:
        tokens, outer = self._tokens, len(self._scopes)
        self._open_scope(body)
        while len(self._scopes) > outer:
            if tokens.accept("{"):
                self._open_scope(body)
            elif tokens.accept("}"):
                self._close_scope(body)
            elif tokens.accept(".loc"):
                self._location()
            elif tokens.accept(".pragma"):
                tokens.skip_past(";")
            elif tokens.next.startswith("."):
                function.variables += [x for x in self._declaration() if isinstance(x, Variable)]
            elif not tokens.accept(";"):
                self._statement(function, body)

    def _open_scope(self, body: list[Statement]) -> None:
        if len(self._scopes) > _MAX_DEPTH:
            self._tokens.fail(f"braces are nested more than {_MAX_DEPTH} deep")
        self._scope_count += 1
        suffix = f"#{self._scope_count}" if len(self._scopes) > 1 else ""
        self._scopes.append(_Scope(suffix, first_statement=len(body)))

    def _close_scope(self, body: list[Statement]) -> None:
        """A label may be used before it is defined, so those of an inner scope are renamed only now."""
        scope = self._scopes.pop()
        for i in range(scope.first_statement, len(body)) if scope.labels and scope.suffix else ():
            match body[i].operands:
                case (Symbol(name),) if name in scope.labels:
                    body[i] = body[i]._replace(operands=(Symbol(name + scope.suffix),))

    def _location(self) -> None:
        tokens = self._tokens
        inlined_at = self._callers_in(tokens.comments.get(tokens.line, ""))
        # LLVM may count an asm string's lines as lines of the source, which Triton's are not.
        is_counted = tokens.line in tokens.later_asm_lines
        place = tokens.integer(), tokens.integer(), tokens.integer()
        if tokens.accept(",") and tokens.accept("function_name"):
            tokens.skip_past("inlined_at")
            caller = tokens.integer(), tokens.integer(), tokens.integer()
            inlined_at = self._sources.get(caller, Source(*caller[:2]))
        if not is_counted:
            self._source = self._sources[place] = Source(*place[:2], inlined_at)

    def _callers_in(self, comment: str) -> Source | None:
        """Triton names them only in a comment, by their files' base names. Those get negative numbers."""
        source = None
        for name, line in reversed(_CALLER.findall(comment[:_MOST_COMMENT])):
            source = Source(self._base_names.setdefault(name, -1 - len(self._base_names)), int(line), source)
        return source

    def _statement(self, function: Function, body: list[Statement]) -> None:
        tokens, line = self._tokens, self._tokens.line
        guard = self._predicate(negated=tokens.accept("!")) if tokens.accept("@") else None
        opcode = tokens.name()
        if guard or not tokens.accept(":"):
            while tokens.next.startswith("."):
                opcode += tokens.take()
            body.append(Statement(opcode, tuple(self._listed(self._operand, ";")), guard, line, self._source))
        elif tokens.accept(".branchtargets"):
            function.branch_tables[opcode] = Group(tuple(self._listed(self._simple_operand, ";")))
        elif tokens.next in (".callprototype", ".calltargets"):
            tokens.skip_past(";")
        else:
            self._scopes[-1].labels.add(opcode)
            body.append(Statement(LABEL, (Symbol(opcode),), None, line, self._source))

    def _operand(self) -> Operand:
        tokens = self._tokens
        if tokens.next in ("{", "("):
            return Group(tuple(self._listed(self._simple_operand, "}" if tokens.take() == "{" else ")")))
        if tokens.accept("["):
            address = Address(self._simple_operand(), self._offset())
            if tokens.accept(","):
                coordinates = self._listed(self._simple_operand, "}") if tokens.accept("{") else []
                address = replace(address, coordinates=Group(tuple(coordinates or [self._simple_operand()])))
            tokens.expect("]")
            return address
        first = self._simple_operand()
        return Group((first, self._simple_operand())) if tokens.accept("|") else first

    def _offset(self) -> int:
        tokens, total = self._tokens, 0
        while tokens.accept("+") or tokens.next == "-":
            total += tokens.integer()
        return total

    def _simple_operand(self) -> Operand:
        tokens = self._tokens
        if tokens.next == "-" or tokens.next[0].isdigit():
            return tokens.number()
        if tokens.accept("!"):
            return self._predicate(negated=True)
        found = self._named(tokens.name())
        return Symbol(found.name, self._offset()) if isinstance(found, Symbol) else found

    def _predicate(self, *, negated: bool) -> Register:
        found = self._named(name := self._tokens.name())
        if not isinstance(found, Register) or found.bits != 1:
            self._tokens.fail(f"{name:.60} is not a predicate that is declared")
        return replace(found, negated=negated)

    def _named(self, name: str) -> Operand:
        numbered = None
        for scope in reversed(self._scopes):
            if name in scope.names:
                return scope.names[name]
            if scope.ranges and (numbered := numbered or _NUMBERED.fullmatch(name)):
                count, bits = scope.ranges.get(numbered[1], (0, 0))
                if int(numbered[2]) < count:
                    return scope.names.setdefault(name, Register(name + scope.suffix, bits))
        if name in ("_", "WARP_SZ"):
            return Sink() if name == "_" else Immediate(32)
        return Special(name) if name.startswith("%") else Symbol(name)
