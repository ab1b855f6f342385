"""`zeroulp.Inputs`: seeded tensors and sizes that excite the bugs which plain random ones leave hidden."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np

from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.observe.host import from_numpy
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, find_format, widen

_OUTLIER, _ONE_IN = 48, 128
_MOST_ELEMENTS = 1 << 27
_FORMATS = "f32", "f16", "bf16", "e4m3", "e5m2"


class Inputs:
    """Each call draws new values. They depend on the seed and the calls before, and on no library's version.

    Tensors are PyTorch's, on the CPU, or with `arrays="numpy"` NumPy's.
    """

    def __init__(
        self, seed: int = 0, *, dtype: Any = "bf16", arrays: Literal["torch", "numpy"] = "torch"
    ) -> None:
        if arrays not in ("torch", "numpy"):
            raise InputError(f'arrays is {arrays!r:.40}, but must be "torch" or "numpy"')
        if not isinstance(seed, int | np.integer):
            raise InputError(f"seed is {seed!r:.40}, but must be an integer")
        self._draws = Draws(f"inputs/{seed}")
        self._dtype: Any = _float_type(dtype)
        self._arrays = arrays

    def size(self, tile: int, tiles: int = 2, *, multiple_of: int = 1) -> int:
        """A ragged size: so many whole tiles, and a part of one more."""
        if not 0 < multiple_of < tile or tile % multiple_of or tiles < 0:
            raise InputError(
                f"no size lies between multiples of {tile} and is a multiple of {multiple_of}; "
                "give a tile that multiple_of divides, and tiles from 0 up"
            )
        return tiles * tile + multiple_of * int(self._draws.integers((), 1, tile // multiple_of - 1))

    def normal(self, *shape: int, dtype: Any = None) -> Any:
        return self._made(self._bell(shape), dtype)

    def outliers(self, *shape: int, dtype: Any = None) -> Any:
        """Rows of very different sizes, with a few large values, in the first and the last column too."""
        x = self._bell(shape)
        is_large = self._draws.integers(x.shape, 1, _ONE_IN) == 1
        rows = is_large.reshape(-1, x.shape[-1])
        rows[::3, -1] = rows[1::3, 0] = True
        sizes = 2.0 ** self._draws.integers((*x.shape[:-1], 1), -8, 0)
        return self._made(np.where(is_large, np.copysign(_OUTLIER, x) + x, x) * sizes, dtype)

    def cancelling(self, *shape: int, dtype: Any = None) -> Any:
        """Each row sums to nearly nothing: it holds large values, and their negatives in another order."""
        x, half = self._bell(shape), _sizes(shape)[-1] // 2
        large = widen(self._rounded(16 * x[..., :half], dtype))
        order = np.argsort(self._draws.integers((half,), 0, 2**31), kind="stable")
        x[..., :half], x[..., half : 2 * half] = large, -large[..., order]
        x[..., 0] += self._bell(x.shape)[..., 0]
        return self._made(x, dtype)

    def offset(self, *shape: int, dtype: Any = None) -> Any:
        """Rows whose means are far from zero, on either side, so that padding with zeros shows."""
        x = self._bell(shape)
        signs = 1 - 2 * (np.arange(x.size // x.shape[-1]) % 2).reshape(*x.shape[:-1], 1)
        return self._made(x - 8 * signs, dtype)

    def _bell(self, shape: Sequence[Any]) -> Array:
        sizes = _sizes(shape)
        return np.asarray(self._draws.bell(sizes) + self._draws.integers(sizes, -(2**23), 2**23) / 2**32)

    def _rounded(self, x: Array, dtype: Any) -> Array:
        return x.astype(np.float32).astype(self._dtype if dtype is None else _float_type(dtype))

    def _made(self, x: Array, dtype: Any) -> Any:
        rounded = self._rounded(x, dtype)
        return rounded if self._arrays == "numpy" else from_numpy(rounded, "torch", torch_on_cpu=True)


def _float_type(dtype: Any) -> Any:
    if (fmt := find_format(dtype)) is None or fmt.name not in _FORMATS:
        raise InputError(f"dtype is {dtype!r:.40}, but Inputs takes float types: {', '.join(_FORMATS)}")
    return fmt.dtype


def _sizes(shape: Sequence[Any]) -> tuple[int, ...]:
    sizes = tuple(shape[0]) if len(shape) == 1 and np.iterable(shape[0]) else tuple(shape)
    if not sizes or not all(isinstance(x, Integral) and int(x) > 0 for x in sizes):
        raise InputError(f"the shape is {sizes!r:.60}, but must be one or more positive integers")
    if np.prod(sizes, dtype=object) > _MOST_ELEMENTS:
        raise InputError(
            f"the shape {sizes!r:.60} has over {_MOST_ELEMENTS:,} elements; choose a smaller one"
        )
    return sizes
