"""`zeroulp.TensorMap`: what `cuTensorMapEncodeTiled` would make of an array."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

from zeroulp.conformance.observe.simulated.host_arrays import host_array
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.ptx.arguments import TiledMap

_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "int32": "s32",
    "int64": "s64",
}
"""Those that a reduction adds or compares in a way of their own. Any other is moved as unsigned integers."""
_MOST_AXES, _LONGEST_BOX, _ALIGNMENT = 5, 256, 16


@dataclass(frozen=True, eq=False)
class TensorMap:
    """An argument for a `CUtensorMap`, or a pointer to one. `box` has its axes in the array's order.

    `swizzle` is 0, or the bytes of a box's row: 32, 64 or 128. What lies outside the array reads as zero, or
    with `fill_nan` as NaN.
    """

    array: Any
    box: Sequence[int]
    _: KW_ONLY
    swizzle: int = 0
    fill_nan: bool = False

    def __post_init__(self) -> None:
        self.tiled("the tensor map's array")

    def tiled(self, name: str) -> TiledMap:
        x, box = host_array(name, self.array), self.box
        if not 1 <= len(x.shape) <= _MOST_AXES or 0 in x.shape or x.item_size not in (1, 2, 4, 8):
            raise InputError(
                f"{name} is {x.dtype} {list(x.shape)}, but needs 1 to {_MOST_AXES} axes, none of them empty, "
                "and elements of up to 8 bytes"
            )
        if x.strides[-1] != x.item_size or any(
            n % _ALIGNMENT or n < 0 for n in (x.buffer.address, *x.strides[:-1])
        ):
            raise InputError(
                f"{name} needs contiguous rows that start on multiples of {_ALIGNMENT} bytes; pad them"
            )
        if not (
            isinstance(box, Sequence)
            and len(box) == len(x.shape)
            and all(isinstance(size, Integral) and 1 <= int(size) <= _LONGEST_BOX for size in box)
        ):
            raise InputError(f"box is {box!r:.60}, but must be {len(x.shape)} sizes from 1 to {_LONGEST_BOX}")
        if (row_bytes := box[-1] * x.item_size) % _ALIGNMENT:
            raise InputError(f"a row of the box has {row_bytes} bytes, but needs a multiple of {_ALIGNMENT}")
        if self.swizzle not in (0, 32, 64, 128) or 0 < self.swizzle < row_bytes:
            raise InputError(
                f"swizzle is {self.swizzle!r:.20}, but must be 0, or 32, 64 or 128 and "
                f"no less than the {row_bytes} bytes of a row of the box"
            )
        element = _TYPES.get(x.dtype, f"u{8 * x.item_size}")
        if self.fill_nan and element[0] in "us":
            raise InputError(f"fill_nan needs floats of 16 bits or more, but {name} is {x.dtype}")
        return TiledMap(
            x.buffer, element, x.shape[::-1], x.strides[-2::-1], box[::-1], self.swizzle, self.fill_nan
        )
