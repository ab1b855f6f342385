"""A kernel's parameters: their sizes from its PTX, and their C++ types from a mangled name."""

import ctypes
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from zeroulp.conformance.observe.simulated.cuda_text import split_list
from zeroulp.simulator.ptx.syntax import Variable

_TYPES = {
    "bool": np.bool_,
    "char": np.int8,
    "signed char": np.int8,
    "unsigned char": np.uint8,
    "short": np.int16,
    "unsigned short": np.uint16,
    "int": np.int32,
    "unsigned int": np.uint32,
    "long": np.int64,
    "unsigned long": np.uint64,
    "long long": np.int64,
    "unsigned long long": np.uint64,
    "float": np.float32,
    "double": np.float64,
    "__half": np.float16,
    "__nv_bfloat16": ml_dtypes.bfloat16,
    "__nv_fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "__nv_fp8_e5m2": ml_dtypes.float8_e5m2,
}
_NUMBERS: dict[str, np.dtype[Any]] = {name: np.dtype(kind) for name, kind in _TYPES.items()}
_VECTOR = re.compile(r"(__half|__nv_bfloat16|double)[234]|(__nv_fp8)x[24](_e\dm\d)")
"""`float4` and the vectors of integers are not among them: kernels move any data with those."""


@dataclass(frozen=True)
class Parameter:
    number: int
    """From 1."""
    name: str
    variable: Variable
    c_type: str
    """Empty, as the name is, where the source does not tell."""

    def __str__(self) -> str:
        return f"argument {self.number} ({self.declaration:.80})"

    @property
    def declaration(self) -> str:
        return f"{self.c_type or self._ptx_type} {self.name}".strip()

    @property
    def label(self) -> str:
        return self.name or f"argument {self.number}"

    @property
    def _ptx_type(self) -> str:
        return f".{self.variable.type}" + ("" if self._is_one_word else f"[{self.size}]")

    @property
    def size(self) -> int:
        return self.variable.size

    @property
    def _is_one_word(self) -> bool:
        return self.variable.size == self.variable.item_size

    @property
    def is_pointer(self) -> bool:
        return self.c_type.endswith(("*", "&")) or "(*)" in self.c_type

    @property
    def may_be_pointer(self) -> bool:
        return self.is_pointer or (not self.c_type and self.variable.type in ("u64", "s64", "b64"))

    @property
    def pointee(self) -> str:
        return re.sub(r" (const|volatile)\b", "", self.c_type[:-1]).strip() if self.is_pointer else ""

    @property
    def element(self) -> np.dtype[Any] | None:
        """What a pointer's array holds, as far as its type tells."""
        vector = _VECTOR.fullmatch(self.pointee)
        return _NUMBERS.get("".join(vector.groups("")) if vector else self.pointee)

    @property
    def scalar(self) -> np.dtype[Any] | None:
        """None for a structure, and for bits of no type."""
        if self.c_type in _NUMBERS:
            return _NUMBERS[self.c_type]
        kind = {"u": "i", "s": "i", "f": "f"}.get(self.variable.type[0])  # PTX calls an int .u32
        return np.dtype(f"{kind}{self.size}") if kind and self._is_one_word else None

    @property
    def has_known_sign(self) -> bool:
        return self.c_type in _NUMBERS


def parameters_of(variables: Sequence[Variable], function: str, names: Sequence[str]) -> list[Parameter]:
    """`function` ends in its parameters' types, in brackets, as a demangled name does."""
    declared, unknown = split_list(_last_brackets(function)), [""] * len(variables)
    names, types = (x if len(x) == len(variables) else unknown for x in (names, declared))
    return [Parameter(i, *x) for i, x in enumerate(zip(names, variables, types, strict=True), 1)]


def _last_brackets(text: str) -> str:
    depth = 0
    for place in reversed(range(len(text) if text.endswith(")") else 0)):
        if not (depth := depth + (text[place] == ")") - (text[place] == "(")):
            return text[place + 1 : -1]
    return ""


def plain_name(symbol: str) -> str:
    """As a call in C++ would have it: with no return type and no parameters."""
    text = demangled(symbol)
    return (
        text.removesuffix(f"({_last_brackets(text)})")
        .removeprefix("void ")
        .replace("(anonymous namespace)::", "")
    )


@cache
def demangled(symbol: str) -> str:
    """By the C++ runtime, which NumPy has loaded. A name that is not mangled stays as it is."""
    if not symbol.startswith("_Z"):
        return symbol
    runtime = ctypes.CDLL("libstdc++.so.6")
    demangle = runtime["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    if not (address := demangle(symbol.encode(), None, None, None)):
        return symbol
    text = ctypes.string_at(address).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return text
