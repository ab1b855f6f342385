"""Files of bare elements, whose type and shape the user gives."""

import re
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.conformance.dumps.readers.base import (
    Contents,
    as_array,
    checked_bytes,
    dense_strides,
    named_dtype,
    opened,
    read_exactly,
    span,
)
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits, find_format, spelt_name, unpack_fp6

RAW_SUFFIXES = (".bin", ".raw")
_LAYOUT = re.compile(
    r"(?P<type>[\w.]+):(?P<shape>(\d{1,18}([x,]\d{1,18})*)?)"
    r"(:((?P<order>[cf])|ld=(?P<ld>\d{1,18})|skip=(?P<skip>\d{1,18})|(?P<big>big)))*",
    re.ASCII,
)
_SHORT_NAMES = {"f64": "float64", "fp64": "float64", "double": "float64", "tf32": "f32"} | {
    f"{kind[0]}{width}": f"{kind}{width}" for kind in ("int", "uint") for width in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class RawLayout:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool = False
    leading: int | None = None
    """Elements from one row to the next, or in Fortran order from one column to the next."""
    skip_bytes: int = 0
    big_endian: bool = False

    @classmethod
    def parse(cls, text: str) -> "RawLayout":
        if not (match := _LAYOUT.fullmatch(text.lower().replace(" ", ""))):
            raise InputError("must look like a=e4m3:128x512, followed by any of :F, :ld=N, :skip=N and :big")
        if (dtype := named_dtype(_SHORT_NAMES.get(name := spelt_name(match["type"]), name))) is None:
            raise InputError("names an unknown type; use a format such as e4m3, bf16 or f32, or i8 to u64")
        shape, fortran = tuple(map(int, re.findall(r"\d+", match["shape"]))), match["order"] == "f"
        checked_bytes(shape, dtype)
        leading = int(match["ld"]) if match["ld"] else None
        if leading is not None and (len(shape) < 2 or leading < shape[0 if fortran else -1]):
            raise InputError(
                "needs two axes for ld, which is at least the length of a row (with :F, a column)"
            )
        return cls(dtype, shape, fortran, leading, int(match["skip"] or 0), bool(match["big"]))


def read_raw(path: Path, layout: RawLayout | None) -> Contents:
    return Contents({path.stem: partial(_read_array, path, layout)}, lone=True)


def _read_array(path: Path, layout: RawLayout | None) -> Array:
    with opened(path) as file:
        size = path.stat().st_size
        if layout is None:
            raise InputError(
                f"a raw file does not tell its type and shape; describe its {size} bytes with "
                f"--raw {path.stem}=TYPE:SHAPE, such as e4m3:128x512"
            )
        dtype, shape, held = layout.dtype, list(layout.shape), size - layout.skip_bytes
        fastest, fmt = 0 if layout.fortran else -1, find_format(dtype)
        padded = shape.copy()
        if layout.leading is not None:
            padded[fastest] = layout.leading
        width_bits = fmt.width_bits if fmt else 8
        is_packed = (
            width_bits < 8
            and 0 < 8 * held == width_bits * prod(padded)
            and all(x[fastest] * width_bits % 8 == 0 for x in (shape, padded))
        )
        if is_packed:
            shape[fastest], padded[fastest] = (x[fastest] * width_bits // 8 for x in (shape, padded))
        strides = dense_strides(padded, layout.fortran)
        least, most = span(shape, strides) * dtype.itemsize, checked_bytes(padded, dtype)
        if held not in (least, most):  # the last row need not be padded
            raise InputError(
                f"it holds {size} bytes, but its description needs {most + layout.skip_bytes}; "
                "correct --raw, and give padded rows with :ld=N"
            )
        file.seek(layout.skip_bytes)
        x = as_array(read_exactly(file, least), dtype, shape, strides, layout.big_endian)
    if fmt and is_packed and width_bits == 6:  # nibbles wait for their order
        return unpack_fp6(bits(x).swapaxes(fastest, -1), fmt).swapaxes(fastest, -1)
    return x
