"""A kernel while it is written: its text, its inputs, and the rows of its output."""

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from benchmarks.random_kernels.values import ORDINARY, SPECIAL, WILD, codes, width

_T = TypeVar("_T")
_REGISTERS = {"pred": "%p", "b16": "%h", "b32": "%r", "b64": "%d", "f32": "%f", "f64": "%g"}
TARGET = "sm_90a"
HEADER = f""".version 8.7
.target {TARGET}
.address_size 64
.extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);
.extern .func __assertfail(.param .b64 a, .param .b64 b, .param .b32 c, .param .b64 d, .param .b64 e);
"""


def expand(pattern: str) -> list[str]:
    """As a shell does: `add{,.rn}.f32` is `add.f32` and `add.rn.f32`."""
    parts = [part.split(",") if i % 2 else [part] for i, part in enumerate(re.split(r"\{(.*?)\}", pattern))]
    return ["".join(chosen) for chosen in itertools.product(*parts)]


def group(registers: Sequence[str]) -> str:
    return f"{{{', '.join(registers)}}}"


class Row(NamedTuple):
    label: str
    start: int
    stop: int
    item_size: int


class Map(NamedTuple):
    """A tensor map over a part of the output. Each list starts with the innermost axis."""

    start: int
    type: str
    sizes: list[int]
    strides: list[int]
    box: list[int]
    swizzle_bytes: int
    fills_with_nan: bool


class Writer:
    """The kernel takes pointers to its input and its output, and perhaps a tensor map.

    `%t` is a thread's number in its block, `%b` its block's, and `%n` its own in the grid.
    """

    def __init__(self, name: str, seed: int, blocks: int, block_size: int) -> None:
        self.name, self.seed, self.rng = name, seed, random.Random(name)
        self.blocks, self.block_size, self.threads = blocks, block_size, blocks * block_size
        self.input, self.output, self.rows = bytearray(), bytearray(), list[Row]()
        self.map: Map | None = None
        self.attributes, self.globals, self.lines = list[str](), list[str](), list[str]()
        self.kinds = np.resize([ORDINARY, WILD, SPECIAL, SPECIAL], self.threads)
        """Of each thread's inputs."""
        self._numbers = itertools.count()

    def pick(self, options: Sequence[_T] | str) -> _T:
        """One of a sequence, or of a pattern's expansions."""
        return self.rng.choice(expand(options) if isinstance(options, str) else options)

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def in_turn(self, options: Sequence[_T], count: int) -> list[_T]:
        """Seeds in a row go through all the options."""
        return [options[(self.seed * count + i) % len(options)] for i in range(count)]

    def unique(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def register(self, type: str = "b32") -> str:
        return self.unique(_REGISTERS.get(type) or _REGISTERS[f"b{max(width(type), 16)}"])

    def emit(self, opcode: str, *operands: object) -> None:
        self.lines.append(f"{opcode} {', '.join(map(str, operands))};")

    def value(self, type: str, opcode: str, *operands: object) -> str:
        """A new register with an instruction's result."""
        self.emit(opcode, target := self.register(type), *operands)
        return target

    def label(self, name: str = "") -> str:
        self.lines.append(f"{(name := name or self.unique('L'))}:")
        return name

    @contextmanager
    def only_if(self, predicate: str) -> Iterator[None]:
        self.emit(f"@!{predicate} bra", end := self.unique("L"))
        yield
        self.label(end)

    def compare(self, relation: str, a: object, b: object) -> str:
        return self.value("pred", f"setp.{relation}.u32", a, b)

    def variable(self, space: str, size: int, alignment: int = 16) -> str:
        """A register with its address."""
        self.emit(f".{space} .align {alignment} .b8 {(name := self.unique('v'))}[{size}]")
        type = "u32" if space == "shared" else "u64"
        return self.value(type, f"mov.{type}", name)

    def draw(self, type: str, count: int = 0) -> np.ndarray:
        """By default one for each thread."""
        return codes(self.rng, type, np.resize(self.kinds, count or self.threads))

    def add_input(self, data: np.ndarray) -> int:
        start = len(self.input)
        self.input += data.tobytes() + bytes(-data.nbytes % 128)
        return start

    def add_row(self, label: str, first: np.ndarray) -> int:
        """A part of the output, with what it holds at the start."""
        start = len(self.output)
        self.output += first.tobytes() + b"\xa5" * (-first.nbytes % 128)
        self.rows.append(Row(label, start, len(self.output), first.itemsize))
        return start

    def load(self, type: str, data: np.ndarray | None = None) -> str:
        """A register with an input for each thread."""
        if type == "pred":
            return self.compare("lt", self.load("b32", codes(self.rng, "b32", self.kinds * 0)), 1 << 31)
        data = self.draw(type) if data is None else data
        size = data.itemsize
        return self.value(type, f"ld.global.b{8 * size}", f"[%in{size}+{self.add_input(data)}]")

    def keep(self, label: str, type: str, register: str) -> None:
        """Store it in a row of its own."""
        if type == "pred":
            type, register = "b8", self.value("b16", "selp.b16", 1, 0, register)
        size = width(type) // 8
        start = self.add_row(label, np.frombuffer(b"\xa5" * size * self.threads, f"u{size}"))
        self.emit(f"st.global.b{8 * size}", f"[%out{size}+{start}]", register)

    def _each_word(self, size: int) -> Iterator[str]:
        """A loop in which a block's threads share out the offsets of 4-byte words."""
        offset = self.value("b32", "shl.b32", "%t", 2)
        start = self.label()
        with self.only_if(self.compare("lt", offset, size)):
            yield offset
            self.emit("add.u32", offset, offset, 4 * self.block_size)
            self.emit("bra", start)

    def shared_copy(self, data: np.ndarray, alignment: int = 128) -> str:
        """The address of shared memory that holds the data, for threads and for asynchronous units."""
        shared, start = self.variable("shared", data.nbytes, alignment), self.add_input(data)
        for offset in self._each_word(data.nbytes):
            word = self.value("b32", "ld.global.b32", f"[{self.offset('%in', offset)}+{start}]")
            self.emit("st.shared.b32", f"[{self.offset(shared, offset)}]", word)
        self.emit("fence.proxy.async")
        self.emit("barrier.sync", 0)
        return shared

    def keep_shared(self, label: str, shared: str, size: int, item_size: int = 4) -> None:
        """Each block's, once all its threads are here."""
        start = self.add_row(label, np.zeros(self.blocks * size // item_size, f"u{item_size}"))
        row = self.offset("%out", "%b", size)
        self.emit("barrier.sync", 0)
        for offset in self._each_word(size):
            word = self.value("b32", "ld.shared.b32", f"[{self.offset(shared, offset)}]")
            self.emit("st.global.b32", f"[{self.offset(row, offset)}+{start}]", word)

    def offset(self, base: str, index: object, step: int = 1) -> str:
        if base.startswith(_REGISTERS["b32"]):
            return self.value("b32", "mad.lo.u32", index, step, base)
        return self.value("b64", "mad.wide.u32", index, step, base)

    def declarations(self) -> list[str]:
        return [f".reg .{type} {name}<{next(self._numbers)}>;" for type, name in _REGISTERS.items()]

    def text(self) -> str:
        """Without `HEADER`, so that kernels can share a module."""
        map = ", .param .align 64 .b8 map[128]" if self.map else ""
        start = [
            ".reg .b32 %t, %b, %n;",
            ".reg .b64 %in, %out, %in<9>, %out<9>;",
            "mov.u32 %t, %tid.x;",
            "mov.u32 %b, %ctaid.x;",
            f"mad.lo.u32 %n, %b, {self.block_size}, %t;",
        ]
        for side in ("in", "out"):
            start += [f"ld.param.u64 %{side}, [{side}put];", f"cvta.to.global.u64 %{side}, %{side};"]
            start += [f"mad.wide.u32 %{side}{size}, %n, {size}, %{side};" for size in (1, 2, 4, 8)]
        entry = f".visible .entry {self.name}(.param .u64 input, .param .u64 output{map})"
        body = [*self.declarations(), *start, *self.lines, "ret;"]
        return "\n".join([*self.globals, entry, *self.attributes, "{", *body, "}", ""])
