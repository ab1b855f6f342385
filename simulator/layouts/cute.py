"""CuTe's layouts, read from the text that C++, pycute and the Python DSL print."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.core import Layout

_LARGEST = 1 << 40
"""Of an offset. Nothing then overflows 64 bits."""
_SWIZZLE = r"(?:Sw|Swizzle|S|SW)[<(_](\d{1,2})[,_](\d{1,2})[,_](-?\d{1,2})[>)]?"
_POINTER = re.compile(
    rf"(?:(?P<swizzle>{_SWIZZLE})_)?(?:[gsr]mem_)?ptr\[(?P<bits>\d{{1,3}})b\]"
    r"\((?:unset|\(nil\)|(?P<address>0x[0-9a-fA-F]{1,16}))\)"
)
_TUPLE = r"[-\d_(),]+"


class Digit(NamedTuple):
    size: int
    stride: int


@dataclass(frozen=True)
class Strided:
    """Shape and stride. Each top-level mode is a list of digits, the fastest first."""

    modes: tuple[tuple[Digit, ...], ...]

    @property
    def sizes(self) -> list[int]:
        return [prod(digit.size for digit in mode) for mode in self.modes]

    def __call__(self, index: Array) -> Array:
        """As in CuTe, the last digit has no end."""
        *digits, last = (digit for mode in self.modes for digit in mode)
        if int(np.abs(index).max()) * abs(last.stride) // prod(x.size for x in digits) > _LARGEST:
            raise InputError("the layout's offsets pass 2^40; give smaller strides")
        total = np.zeros_like(index)
        for size, stride in digits:
            index, place = np.divmod(index, size)
            total += place * stride
        return np.asarray(total + index * last.stride)


@dataclass(frozen=True)
class Swizzle:
    bits: int
    base: int
    shift: int
    unit: int = 1
    """What it sees of an offset of 1: on a pointer, the bytes of an element."""

    def __post_init__(self) -> None:
        if self.bits > abs(self.shift) or self.period > _LARGEST:
            raise InputError(
                "in Sw<bits,base,shift>, bits is at most |shift|, and the three sum to at most 40"
            )
        if self.bits and 1 << self.base < self.unit:
            raise InputError(f"this swizzle counts bytes, and would cut up elements of {self.unit}")

    @property
    def period(self) -> int:
        return 1 << self.bits + self.base + abs(self.shift)

    def __call__(self, offset: Array) -> Array:
        seen, mask = offset * self.unit, (1 << self.bits) - 1 << self.base
        flips = seen >> self.shift & mask if self.shift > 0 else (seen & mask) << -self.shift
        return np.asarray((seen ^ flips) // self.unit)


@dataclass(frozen=True)
class Shift:
    by: int

    def __call__(self, offset: Array) -> Array:
        return offset + self.by


@dataclass(frozen=True)
class CuteLayout:
    """`outer[-1] o … o outer[0] o inner`."""

    inner: Strided
    outer: tuple[Strided | Swizzle | Shift, ...]
    element_bytes: int | None
    """Where a pointer states it."""

    @property
    def shape(self) -> tuple[int, int]:
        """The first mode goes down, and all others across. A single mode is one row."""
        first, *others = self.inner.sizes
        return (first, prod(others)) if others else (1, first)

    def offsets(self) -> Array:
        """In elements: [row, column]."""
        offset = self.inner(np.arange(prod(self.shape)))
        for function in self.outer:
            offset = function(offset)
        if offset.min() < 0:
            raise InputError(f"the layout reaches offset {offset.min()}; put `{-offset.min()} o` before it")
        return offset.reshape(self.shape, order="F")

    def over_tile(self, rows: int, columns: int) -> Layout:
        """Read as (thread, value) to an index in a column-major tile, like CuTe's TV layouts."""
        index = self.offsets()
        if len(self.inner.modes) < 2 or index.max() >= rows * columns:
            raise InputError(
                f"with tile, the layout needs a mode of threads, a mode of values, and results below "
                f"{rows * columns}; it has {len(self.inner.modes)} modes and reaches {index.max()}"
            )
        return Layout(
            "cute",
            (("thread", self.shape[0]), ("value", self.shape[1])),
            (("row", rows), ("column", columns)),
            lambda thread, value: np.divmod(index[thread, value], rows)[::-1],
        )


def is_cute(text: str) -> bool:
    return re.search(r"[\d)?}]\s*:\s*[-\d_(?]", text) is not None or re.match(_SWIZZLE, text) is not None


def parse_cute(text: str) -> CuteLayout:
    """Such as `Sw<3,3,3> o _0 o (_16,_64):(_64,_1)`. A swizzle counts elements, but on a pointer bytes."""
    if "?" in text or "@" in text:
        raise InputError("a CuTe layout needs a number for each size and stride, with no ? or @")
    squeezed = (re.sub(r"\s*([^\w\s])\s*", r"\1", part.strip()) for part in re.split(r"\bo\b|∘", text))
    *parts, last = squeezed
    outer, element_bytes = list[Strided | Swizzle | Shift](), None
    for part in parts:
        if pointer := _POINTER.fullmatch(part):
            element_bytes = _pointer_bytes(pointer)
            outer = _on_pointer(outer, pointer, element_bytes)
        else:
            outer.append(_function(part))
    return CuteLayout(_strided(last.removesuffix(":")), tuple(reversed(outer)), element_bytes)


def _pointer_bytes(pointer: re.Match[str]) -> int:
    if int(pointer["bits"]) not in (8, 16, 32, 64, 128):
        raise InputError(f"elements of {pointer['bits']} bits are not drawn; recast the layout to 8 bits")
    return int(pointer["bits"]) // 8


def _on_pointer(
    outer: list[Strided | Swizzle | Shift], pointer: re.Match[str], element_bytes: int
) -> list[Strided | Swizzle | Shift]:
    """A pointer's swizzle sees the address, so the place of the pointer within its period matters."""
    functions = [*outer, _function(pointer["swizzle"])] if pointer["swizzle"] else outer
    match functions:
        case []:
            return []
        case [Swizzle(bits, base, shift) as swizzle]:
            start = int(pointer["address"] or "0", 16) % swizzle.period if bits else 0
            return [Swizzle(bits, base, shift, element_bytes), Shift(start // element_bytes)]
    raise InputError("only one swizzle can come before a pointer")


def _function(part: str) -> Strided | Swizzle | Shift:
    if match := re.fullmatch(_SWIZZLE, part):
        return Swizzle(*map(int, match.groups()))
    if re.fullmatch(r"_?-?\d{1,12}", part):
        return Shift(int(part.lstrip("_")))
    return _strided(part)


def _strided(part: str) -> Strided:
    try:
        if not (match := re.fullmatch(f"({_TUPLE}):({_TUPLE})", part)):
            raise ValueError
        shape, stride = (_nested(side) for side in match.groups())
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        raise InputError(
            f"cannot read {part!r:.60}; a CuTe layout is shape:stride, such as (_16,_64):(_64,_1), "
            "perhaps after a swizzle and an offset, such as Sw<3,3,3> o _0 o"
        ) from None
    modes = tuple(tuple(_digits(*mode)) for mode in _paired(shape, stride))
    digits = [digit for mode in modes for digit in mode]
    if any(size < 1 for size, _ in digits):
        raise InputError(f"in {part!r:.60}, each size must be at least 1")
    if max(prod(size for size, _ in digits), sum(size * abs(step) for size, step in digits)) > _LARGEST:
        raise InputError(f"in {part!r:.60}, the size and the offsets must stay below 2^40")
    return Strided(modes)


def _nested(text: str) -> object:
    """As lists, since to CuTe `(4)` is a tuple of one."""
    return ast.literal_eval(re.sub(r"(?<!\d)_", "", text).translate(str.maketrans("()", "[]")))


def _paired(shape: object, stride: object) -> list[tuple[object, object]]:
    if isinstance(shape, int) and isinstance(stride, int):
        return [(shape, stride)]
    if isinstance(shape, list) and isinstance(stride, list) and len(shape) == len(stride) > 0:
        return list(zip(shape, stride, strict=True))
    raise InputError("the shape and the stride must be nested alike, with a stride for each size")


def _digits(shape: object, stride: object) -> Iterator[Digit]:
    if isinstance(shape, int) and isinstance(stride, int):
        yield Digit(shape, stride)
    else:
        for pair in _paired(shape, stride):
            yield from _digits(*pair)
