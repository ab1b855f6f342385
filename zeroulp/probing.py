"""`identify`: the recipe that a user's matrix product follows."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Literal, get_args

from zeroulp.conformance.families.matmul.search.kernels import Arrays, Kernel
from zeroulp.conformance.families.matmul.search.of_kernel import identify_kernel
from zeroulp.conformance.identify.fits import Fits
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_present_mode
from zeroulp.simulator.formats import Format, get_format
from zeroulp.simulator.models.matmul.scales import Scaling
from zeroulp.simulator.models.parameters import Parameter
from zeroulp.simulator.models.registry import MODELS
from zeroulp.simulator.oracles import get_oracle

_OPERANDS = ("f16", "bf16", "e4m3", "e5m2", "f32")
_PINS = ("arch", "instruction", "accumulator", "promote_every", "split_length")


def identify(
    function: Callable[..., Any],
    shape: Sequence[int],
    dtype: object,
    *,
    scaling: Scaling | None = None,
    arrays: Arrays | None = None,
    b_layout: Literal["nk", "kn"] | None = None,
    **known: Any,
) -> Fits:
    """The models and parameters that give the bits of `function(a, b)` at one `shape`, (M, N, K).

    `dtype` is the operands' format, or a pair for a and b. With `scaling`, the call is
    `function(a, b, scale_a, scale_b)`. `arrays` is by default the library that `function` or `dtype` comes
    from. b is then [K, N] for PyTorch and CuPy, as a transposed view, and [N, K] for NumPy.
    What is `known`, such as `arch="hopper"`, is not searched.
    """
    if not callable(function):
        raise InputError("the first argument must be a function; for a file, run zeroulp identify FILE")
    sizes = tuple(shape) if isinstance(shape, Sequence) else ()
    if len(sizes) != 3 or not all(isinstance(size, Integral) and size > 0 for size in sizes):
        raise InputError(f"shape is {shape!r:.60}, but must be three positive whole numbers: (M, N, K)")
    pair = dtype if isinstance(dtype, tuple | list) and len(dtype) == 2 else (dtype, dtype)
    arrays = Parameter("arrays", _library_of(function, pair[0]), str, get_args(Arrays)).check(arrays)
    rules = MODELS["gemm"].parameters
    if unknown := known.keys() - {*_PINS}:
        raise InputError(f"identify has no argument {min(unknown)}; what may be known is {', '.join(_PINS)}")
    pins = {name: rules[name].check(value) for name, value in known.items()}
    layout = Parameter("b_layout", "nk" if arrays == "numpy" else "kn", str, ("nk", "kn")).check(b_layout)
    m, n, k = map(int, sizes)
    kernel = Kernel(in_present_mode(function), (m, n, k), rules["scaling"].check(scaling), arrays, layout)
    return identify_kernel(kernel, _operand(pair[0]), _operand(pair[1]), pins, get_oracle())


def _operand(dtype: object) -> Format:
    if (fmt := get_format(dtype)).name not in _OPERANDS:
        raise InputError(f"dtype is {fmt.name}, but must be {' or '.join(_OPERANDS)}")
    return fmt


def _library_of(function: Callable[..., Any], dtype: object) -> str:
    modules = getattr(getattr(function, "func", function), "__module__", None), type(dtype).__module__
    return next((name for x in modules if (name := str(x).partition(".")[0]) in ("torch", "cupy")), "numpy")
