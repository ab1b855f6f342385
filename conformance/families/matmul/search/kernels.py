"""A user's matrix product: called at its own shape, with a few distinct rows."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

import numpy as np

from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.families.matmul.search.probes import Tensors, scale_shapes
from zeroulp.conformance.observe.host import from_numpy, to_numpy
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits, type_name
from zeroulp.simulator.matrices import shape_text
from zeroulp.simulator.models.matmul.scales import Scaling
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.models.registry import MODELS

Arrays = Literal["numpy", "cupy", "torch"]


class UnevenError(Exception):
    """Equal rows and columns gave different bits in different places, so no one recipe can fit."""


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    shape: tuple[int, int, int]
    scaling: Scaling | None
    arrays: Arrays
    b_layout: Literal["nk", "kn"]

    def run(self, tensors: Tensors) -> Capture:
        """Rows repeat until they fill the shape. If b has more than N of them, that takes several calls."""
        n, count = self.shape[1], len(tensors["b"])
        by_column = [name for name in ("b", "scale_b") if len(tensors.get(name, ())) == count]
        parts = [tensors | {name: tensors[name][j : j + n] for name in by_column} for j in range(0, count, n)]
        out = np.concatenate([self._call(part) for part in parts], axis=1)
        params = {"scaling": self.scaling, "out_dtype": type_name(out)}
        return Capture(Problem(MODELS["gemm"], tensors, params), {"out": out})

    def _call(self, tensors: Tensors) -> Array:
        m, n, k = self.shape
        shapes = {"a": (m, k), "b": (n, k)} | (scale_shapes(self.scaling, m, n, k) if self.scaling else {})
        arguments = [self._argument(name, np.resize(tensors[name], shapes[name])) for name in shapes]
        out = to_numpy("the function's result", self.function(*arguments))
        formats = MODELS["gemm"].parameters["out_dtype"].choices
        if out.shape != (m, n) or type_name(out) not in formats:
            raise InputError(
                f"the function returned {type_name(out)} {shape_text(out)}, "
                f"but must return [{m}, {n}] in {' or '.join(formats)}"
            )
        rows, cols = len(tensors["a"]), len(tensors["b"])
        if (bits(out) != bits(out)[np.arange(m) % rows][:, np.arange(n) % cols]).any():
            raise UnevenError
        return out[:rows, :cols].copy()

    def _argument(self, name: str, x: Array) -> Any:
        """With `kn`, in the layouts that `torch._scaled_mm` asks for."""
        if self.b_layout == "nk" or name == "a" or x.ndim < 2:
            return self._array(x)
        if name == "scale_a":
            return self._array(x.T.copy()).T if self.scaling in ("block", "row_block") else self._array(x)
        return self._array(x).T if name == "b" or self.scaling == "block" else self._array(x.T.copy())

    def _array(self, x: Array) -> Any:
        if self.arrays == "numpy":
            return x
        try:
            library = import_module(self.arrays)
        except ImportError:
            raise InputError(
                f"arrays is {self.arrays}, which is not installed; install it, or use numpy"
            ) from None
        on_cpu = self.arrays == "torch" and not library.cuda.is_available()
        return from_numpy(x, self.arrays, on_cpu)
