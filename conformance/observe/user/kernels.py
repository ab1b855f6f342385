"""Running a user's kernel on our inputs, in the kind of array that it takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import numpy as np

from zeroulp.conformance.dumps.own_models import REFERENCE
from zeroulp.conformance.observe.host import from_numpy, to_numpy
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits, find_format
from zeroulp.simulator.models.model import Model


def host_inputs(model: Model, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The model's tensors among the arguments, as NumPy arrays. Python's numbers stay as they are."""
    given = {name: x for name, x in arguments.items() if name in model.inputs and x is not None}
    model.require_inputs(given)
    return {name: x if isinstance(x, int | float) else to_numpy(name, x) for name, x in given.items()}


def _placed(x: Array, arrays: str) -> Any:
    """A row-major copy. A code of 4 or 6 bits takes a byte, since neither library has such a type."""
    if arrays == "numpy":
        return np.array(x, order="C")
    x, fmt = np.asarray(x, order="C"), find_format(x.dtype)  # `from_numpy` makes the copy
    return from_numpy(bits(x) if fmt and fmt.width_bits < 8 else x, arrays)


@dataclass(frozen=True)
class UserKernel:
    function: Any
    """A callable, or package.module:name, which only a live run imports."""
    arrays: str
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not (
            REFERENCE.fullmatch(self.function) if type(self.function) is str else callable(self.function)
        ):
            raise InputError(
                "the kernel must be a function or 'package.module:name'; for an output, use assert_exact"
            )
        if self.arrays not in ("numpy", "cupy", "torch"):
            raise InputError(f"arrays is {self.arrays!r:.60}, but must be numpy, cupy or torch")

    def launch(self, model: Model, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Call the kernel on copies of the inputs, and name its outputs as the model does."""
        function = self.function if callable(self.function) else resolve_name(self.function)
        placed = {name: _placed(x, self.arrays) if np.ndarray is type(x) else x for name, x in inputs.items()}
        got = function(**placed, **self.options)
        values = got if isinstance(got, tuple | list) else (got,)
        if got is None or len(values) not in (len(model.outputs), len(model.all_outputs)):
            raise InputError(f"the kernel must return {' and '.join(model.outputs)}")
        return {name: to_numpy(name, x).copy() for name, x in zip(model.all_outputs, values, strict=False)}
