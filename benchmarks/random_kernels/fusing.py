"""Float arithmetic that invites the assembler to fuse, merge and fold, in branches, loops and calls."""

from collections.abc import Callable

import numpy as np

from benchmarks.random_kernels.values import ORDINARY, SPECIAL, WILD, float_code, width
from benchmarks.random_kernels.writer import Writer

_TYPES = 7 * ["f32"] + ["f64", "f16", "bf16", "f16x2", "bf16x2"]
_MAX_DEPTH = 2


class _Program:
    def __init__(self, w: Writer) -> None:
        self.w, self.type = w, w.pick(_TYPES)
        self.bits = f"b{width(self.type)}"
        self.held = w.pick([self.type, self.bits])
        """NVRTC declares float registers, and Triton plain ones."""
        self.ftz = ".ftz" if self.type in ("f32", "f16", "f16x2") and w.chance(0.3) else ""
        self.flags = [w.load("pred") for _ in range(3)]
        self.trips = w.value("b32", "and.b32", w.load("b32"), 7)
        self.known = [w.load(self.type) for _ in range(w.rng.randint(4, 8))]
        self.unused, self.written, self.depth = list[str](), list[tuple[str, ...]](), 0

    def any(self) -> str:
        x = self.w.pick(self.unused if self.unused and self.w.chance(0.6) else self.known)
        self.unused = [other for other in self.unused if other != x]
        return x

    def opcode(self, name: str) -> str:
        ftz = self.ftz if self.w.chance(0.97) else ""
        return f"{name}{ftz}.{self.type}"

    def new(self, opcode: str, *operands: str) -> str:
        self.written.append((opcode, *operands))
        return self.w.value(self.held, opcode, *operands)

    def constant(self, exponent: int | None = None, *, negative: bool = False) -> str:
        """A power of two if it has an exponent. It is an immediate, or comes through a move."""
        w, fraction = self.w, 0.0
        if exponent is None:
            exponent, fraction, negative = w.rng.randint(-3, 3), w.rng.random(), w.chance(0.2)
        code = float_code(self.type, exponent, fraction, negative=negative)
        if self.type not in ("f32", "f64"):
            return w.value(self.held, f"mov.{self.bits}", code)
        text = f"0f{code:08x}" if self.type == "f32" else f"0d{code:016x}"
        return text if w.chance(0.6) else w.value(self.held, f"mov.{self.type}", text)

    def operand(self) -> str:
        return self.constant() if self.w.chance(0.12) else self.any()

    def product(self) -> str:
        return self.new(self.opcode("mul.rn" if self.w.chance(0.08) else "mul"), self.any(), self.operand())

    def sum(self, first: str = "") -> str:
        name = self.w.pick("{add,add,sub}") + (".rn" if self.w.chance(0.08) else "")
        operands = [first or self.any(), self.operand()]
        self.w.rng.shuffle(operands)
        return self.new(self.opcode(name), *operands)

    def fused(self) -> str:
        return self.sum(self.product())

    def of_two_products(self) -> str:
        return self.new(self.opcode(self.w.pick("{add,sub}")), self.product(), self.product())

    def passed_on(self) -> str:
        x, kind = self.product() if self.w.chance(0.5) else self.any(), self.w.pick("{neg,mov,one,abs}")
        if kind == "one":
            one = self.constant(0, negative=self.w.chance(0.5))
            return self.new(self.opcode(self.w.pick("mul{,,.rn}")), x, one)
        return self.new(f"mov.{self.bits}" if kind == "mov" else self.opcode(kind), x)

    def scaled(self) -> str:
        x = self.product() if self.w.chance(0.5) else self.any()
        scale = self.constant(self.w.pick([-4, -3, -2, -1, 1, 2, 3]), negative=self.w.chance(0.2))
        return self.new(self.opcode(self.w.pick("mul{,,.rn}")), x, scale)

    def other(self) -> str:
        name = self.w.pick("{fma.rn,min,max,selp}")
        if name == "selp":
            type = self.type if self.type in ("f32", "f64") else self.bits
            return self.new(f"selp.{type}", self.any(), self.any(), self.w.pick(self.flags))
        return self.new(self.opcode(name), *(self.any() for _ in range(3 if name == "fma.rn" else 2)))

    def quotient(self) -> str:
        if self.type != "f32":
            return self.fused()
        w = self.w
        numerator = self.constant(0) if w.chance(0.15) else self.operand()
        divisor = self.constant(w.pick([None, None, None, 0, 1, -2])) if w.chance(0.4) else self.any()
        x = self.new(self.opcode(w.pick("div.{full,full,approx,rn}")), numerator, divisor)
        return self.sum(x) if w.chance(0.5) else x

    def function(self) -> str:
        if self.type != "f32":
            return self.product()
        name = self.w.pick("{rcp,rcp,ex2,lg2,sqrt,rsqrt,sin,cos}.approx")
        return self.new(self.opcode(name), self.constant() if self.w.chance(0.3) else self.any())

    def of_constants(self) -> str:
        x = self.new(self.opcode("mul"), self.constant(), self.constant())
        return self.new(self.opcode("add"), x, self.constant()) if self.w.chance(0.3) else x

    def repeated(self) -> str:
        """An instruction again, which the assembler may merge with the first."""
        scope = {*self.known}
        usable = [x for x in self.written if all(y in scope or y[0] != "%" for y in x[1:])]
        return self.new(*self.w.pick(usable)) if usable else self.product()

    def assign(self, variable: str, guard: str = "") -> None:
        """Mostly from an expression that reads it."""
        w = self.w
        if w.chance(0.3):
            w.emit(f"{guard}mov.{self.bits}", variable, self.any())
        elif w.chance(0.7):
            w.emit(guard + self.opcode(w.pick("{add,sub}")), variable, variable, self.product())
        else:
            w.emit(guard + self.opcode("mul"), variable, w.pick([variable, self.any()]), self.operand())

    def variable(self) -> str:
        first = self.constant() if self.w.chance(0.2) else self.any()
        return self.w.value(self.held, f"mov.{self.bits}", first)

    def guarded(self) -> str:
        self.assign(x := self.variable(), f"@{self.w.pick('{,!}')}{self.w.pick(self.flags)} ")
        return x

    def inner(self, variables: list[str]) -> None:
        """Statements whose results leave only through these variables."""
        outer = self.known
        self.known, self.unused, self.depth = [*outer, *variables], [*self.unused, *variables], self.depth + 1
        self.statements(self.w.rng.randint(0, 3))
        for x in variables:
            self.assign(x)
        self.known, self.unused, self.depth = outer, [x for x in self.unused if x in outer], self.depth - 1

    def branch(self) -> str:
        w, x, end = self.w, self.variable(), self.w.unique("L")
        with w.only_if(w.pick(self.flags)):
            self.inner([x])
            w.emit("bra", end)
        if w.chance(0.5):
            self.inner([x])
        w.label(end)
        return x

    def loop(self) -> str:
        w, variables = self.w, [self.variable() for _ in range(self.w.rng.randint(1, 2))]
        count, start = w.value("b32", "mov.b32", 0), w.label()
        if w.chance(0.4):
            w.emit('.pragma "nounroll"')
        self.inner(variables)
        w.emit("add.u32", count, count, 1)
        w.emit(f"@{w.compare('lt', count, w.pick([self.trips, self.trips, 2, 5]))} bra", start)
        self.known, self.unused = self.known + variables[1:], self.unused + variables[1:]
        return variables[0]

    def call(self) -> str:
        """Once or twice, with arguments in `.param` as compilers pass them."""
        w, name, bits = self.w, self.w.unique(f"{self.w.name}_function"), self.bits
        if bits == "b16":
            return self.fused()
        outer = w.lines, self.known, self.unused
        w.lines, self.unused = [], []
        self.known = [w.value(self.held, f"ld.param.{bits}", f"[{x}]") for x in "abc"]
        w.emit(f"st.param.{bits}", "[result]", w.pick([self.product, self.sum, self.fused])())
        parameters = ", ".join(f".param .{bits} {x}" for x in "abc")
        head = f".func (.param .{bits} result) {name}({parameters})"
        w.globals += [head, "{", *w.declarations(), *w.lines, "ret;", "}"]
        w.lines, self.known, self.unused = outer
        result = self.any()
        for _ in range(w.pick([1, 1, 2])):
            arguments = [result, self.any(), self.product() if w.chance(0.5) else self.any()]
            w.lines += ["{", f".param .{bits} p0, p1, p2, returned;"]
            for number, x in enumerate(arguments):
                w.emit(f"st.param.{bits}", f"[p{number}]", x)
            w.emit("call.uni", "(returned)", name, "(p0, p1, p2)")
            result = w.value(self.held, f"ld.param.{bits}", "[returned]")
            w.lines.append("}")
        return result

    def statements(self, count: int) -> None:
        kinds: list[Callable[[], str]] = [
            *4 * [self.product, self.sum, self.fused],
            *2 * [self.of_two_products, self.passed_on, self.quotient, self.other],
            *(self.scaled, self.function, self.of_constants, self.repeated, self.guarded),
            *((self.branch, self.loop, self.call) if self.depth < _MAX_DEPTH else ()),
        ]
        for _ in range(count):
            x = self.w.pick(kinds)()
            self.known, self.unused = [*self.known, x], [*self.unused, x]


def fusing(name: str, seed: int) -> Writer:
    w = Writer(name, seed, 1, 128)
    w.kinds = np.resize([ORDINARY, ORDINARY, WILD, SPECIAL], w.threads)
    program = _Program(w)
    inputs = len(program.known)
    program.statements(w.rng.randint(3, 20))
    for x in program.known[inputs:]:
        if w.chance(0.95 if x in program.unused else 0.15) or x == program.known[-1]:
            w.keep(x, program.type, x)
    return w
