"""The operands of every dense `mma.sync` and `wgmma`, found by the instruction's name in PTX."""

import re
from dataclasses import dataclass, replace

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.layouts.core import Layout, wgmma_accumulator
from zeroulp.simulator.layouts.mma import warp_fragment

_FP8, _INT8, _INT4 = ("e4m3", "e5m2"), ("s8", "u8"), ("s4", "u4")
_BITS = {
    **{"f64": 64, "tf32": 32, "f16": 16, "bf16": 16, "b1": 1},
    **dict.fromkeys((*_FP8, *_INT8), 8),
    **dict.fromkeys(_INT4, 4),
}
MMA_TYPES = {
    (8, 4): ("f64", "f16"),
    (8, 16): _INT8,
    (8, 32): _INT4,
    (8, 128): ("b1",),
    (16, 4): ("tf32", "f64"),
    (16, 8): ("f16", "bf16", "tf32", "f64"),
    (16, 16): ("f16", "bf16", *_INT8, *_FP8, "f64"),
    (16, 32): (*_INT8, *_FP8, *_INT4, "e3m2", "e2m3", "e2m1"),
    (16, 64): (*_INT4, "e2m1"),
    (16, 128): ("b1",),
    (16, 256): ("b1",),
}
"""By M and K, the types of A and B. A name without a type means the first."""
WGMMA_TYPES = {8: ("tf32",), 16: ("f16", "bf16"), 32: (*_FP8, *_INT8), 256: ("b1",)}
"""By K."""

_SHAPE = re.compile(r"m(\d{1,6})n(\d{1,6})k(\d{1,6})")
_OPERANDS = {"a": "a", "b": "b", "c": "c", "d": "c", "acc": "c"}
_TYPES = {*_BITS, "e3m2", "e2m3", "e2m1", "f32", "s32"}
_SILENT = re.compile(
    r"sync|aligned|mma_async|satfinite|and|xor|popc|r[nzmp]|kind::\w+|block_scale|scale_vec::\w+|ue8m0|ue4m3"
)


@dataclass(frozen=True)
class Instruction:
    """What a name says. `operand` is a, b or c, which stands for D too."""

    family: str
    m: int
    n: int
    k: int
    operand: str
    types: tuple[str, ...]
    """Of D, A, B and C as in PTX, or only the one of A and B, or none."""
    majors: tuple[str, ...]

    @property
    def known_types(self) -> tuple[str, ...]:
        if self.family == "wgmma":
            known = WGMMA_TYPES.get(self.k) if self.m == 64 else None
            shapes = [f"m64nNk{k}" for k in WGMMA_TYPES]
        else:
            known = MMA_TYPES.get((self.m, self.k)) if self.n == 8 else None
            shapes = [f"m{m}n8k{k}" for m, k in MMA_TYPES]
        if known is None:
            raise InputError(f"{self.family} has no shape {self.shape}; it has {', '.join(shapes)}")
        return known

    @property
    def shape(self) -> str:
        return f"m{self.m}n{self.n}k{self.k}"

    @property
    def dtype(self) -> str:
        """Of A, or of B if that is the operand."""
        given = self.types[1:3] or self.types or self.known_types[:1]
        if wrong := [name for name in given if name not in self.known_types]:
            raise InputError(
                f"{self.family}.{self.shape} takes {', '.join(self.known_types)}, not {wrong[0]}"
            )
        return given[-1 if self.operand == "b" else 0]

    @property
    def sums_in_f16(self) -> bool:
        return len(self.types) > 1 and self.types[0] == "f16"


def parse_instruction(name: str) -> Instruction | None:
    """Such as `mma.m16n8k8.tf32.a`, or a whole opcode with or without an operand. None for other names."""
    family, *parts = name.strip().lower().split(".")
    shapes = [match for part in parts if (match := _SHAPE.fullmatch(part))]
    if family not in ("mma", "wgmma") or len(shapes) != 1:
        return None
    operand = _OPERANDS[parts.pop()] if parts[-1] in _OPERANDS else "c"
    types, majors = (tuple(part for part in parts if part in kind) for kind in (_TYPES, ("row", "col")))
    for part in parts:
        if part not in (*types, *majors, shapes[0][0]) and not _SILENT.fullmatch(part):
            raise InputError(
                f"{'.' + part!r:.30} is not known in {family}; give a dense shape, perhaps types, "
                "and then .a, .b or .c"
            )
    m, n, k = map(int, shapes[0].groups())
    return Instruction(family, m, n, k, operand, types, majors)


def fragment(instruction: Instruction) -> Layout:
    """Who holds each element of the operand. Elements count through the registers, low bits first."""
    x, dtype = instruction, instruction.dtype
    if x.family == "wgmma":
        return _of_warpgroup(x)
    if (x.m, x.k, dtype) == (8, 4, "f16"):
        return _of_quad_pairs(x)
    if x.majors not in ((), ("row", "col")):
        raise InputError(f"mma.{x.shape} of {dtype} is always .row.col")
    # The narrow floats fill a byte each where K is 32, and e2m1 a nibble where it is 64.
    return warp_fragment(x.operand, x.m, x.k, _BITS.get(dtype, 256 // x.k))


def _of_warpgroup(x: Instruction) -> Layout:
    accumulator = wgmma_accumulator(x.n)
    if x.dtype in (*_INT8, "b1") and x.n > 24 and x.n % 16:
        raise InputError(f"n is {x.n}, but a wgmma of {x.dtype} is 8, 24 or a multiple of 16 columns wide")
    if x.operand == "b":
        raise InputError("no thread holds wgmma's B, which stays in shared memory; see smem.swizzle128")
    if x.operand == "c":
        last = "element" if x.sums_in_f16 else "register"
        source = *accumulator.source[:2], (last, x.n // 2)
        return replace(accumulator, name=f"wgmma.{x.shape}.acc", source=source)
    one = warp_fragment("a", 16, x.k, _BITS[x.dtype])

    def place(warp: Array, lane: Array, element: Array) -> tuple[Array, Array]:
        row, k = one(lane, element)
        return 16 * warp + row, k

    return Layout(f"wgmma.{x.shape}.a", (("warp", 4), *one.source), (("row", 64), ("k", x.k)), place)


def _of_quad_pairs(x: Instruction) -> Layout:
    """Volta's m8n8k4 is four products at once. Product p belongs to quads p and p + 4."""
    if len(x.majors) not in (0, 2):
        raise InputError("give both of A's and B's orders, such as .row.col, or neither")
    a_major, b_major = x.majors or ("row", "col")
    runs_along_k = a_major == "row" if x.operand == "a" else b_major == "col"

    def place(lane: Array, element: Array) -> tuple[Array, Array, Array]:
        product, upper, within = lane // 4 % 4, lane // 16 * 4, lane % 4
        if x.operand == "c" and not x.sums_in_f16:
            return product, upper + (element & 2) + (lane & 1), (element & 5) + (lane & 2)
        if x.operand == "c" or runs_along_k:
            return product, upper + within, element
        return product, upper + element, within

    across = ("column", 8) if x.operand == "c" else ("k", 4)
    target = ("product", 4), ("column" if x.operand == "b" else "row", 8), across
    return Layout(f"mma.m8n8k4.f16.{x.operand}", (("lane", 32), ("element", across[1])), target, place)
