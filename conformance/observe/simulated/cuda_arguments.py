"""A CUDA launch's arguments, checked against the kernel's parameters."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from zeroulp.conformance.observe.simulated.cuda_maps import TensorMap
from zeroulp.conformance.observe.simulated.cuda_signature import Parameter
from zeroulp.conformance.observe.simulated.host_arrays import HostArray, host_array, is_array
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.arguments import Argument, Buffer
from zeroulp.simulator.ptx.instructions.tensor_maps import MAP_BYTES
from zeroulp.simulator.ptx.variables import aligned_zeros

_PAIRS = {"complex64": "float32", "complex128": "float64"}


class Arguments:
    """It must outlive the launch."""

    def __init__(self, kernel: str, parameters: Sequence[Parameter], values: Sequence[Any]) -> None:
        if not isinstance(values, tuple | list):
            raise InputError(
                f"the arguments are a {type(values).__name__}, but must be a tuple, such as (x,)"
            )
        if len(values) != len(parameters):
            listed = ", ".join(x.declaration for x in parameters)
            raise InputError(
                f"{kernel:.80} takes {len(parameters)} arguments ({listed:.400}), but got {len(values)}"
            )
        self.reachable: list[Buffer] = []
        self._maps: list[Array] = []
        self.values = [self._checked(*pair) for pair in zip(parameters, values, strict=True)]

    def _checked(self, parameter: Parameter, value: Any) -> Argument:
        if isinstance(value, TensorMap):
            return self._tensor_map(parameter, value)
        if parameter.may_be_pointer and isinstance(value, Buffer):
            return value
        if parameter.may_be_pointer and is_array(value):
            x = host_array(parameter.label, value)
            _require_element(parameter, x)
            return x.buffer
        if parameter.may_be_pointer and value is None:
            return bytes(parameter.size)
        if parameter.is_pointer:
            if isinstance(value, np.uint64):
                return value.tobytes()
            raise _wrong(parameter, value, "a NumPy array, a CPU tensor or None, or an address as np.uint64")
        if parameter.scalar is not None:
            return _scalar(parameter, parameter.scalar, value)
        return _structure(parameter, value)

    def _tensor_map(self, parameter: Parameter, value: TensorMap) -> Argument:
        tiled = value.tiled(parameter.label)
        if parameter.size == MAP_BYTES:
            return tiled
        if not parameter.may_be_pointer or parameter.element is not None:
            raise InputError(f"{parameter} is no CUtensorMap, nor a pointer to one, but got a TensorMap")
        self._maps.append(encoded := aligned_zeros(MAP_BYTES))
        encoded[:] = np.frombuffer(tiled.encoded(tiled.buffer.address), np.uint8)
        self.reachable.append(tiled.buffer)
        return Buffer.of_array(f"the map of {parameter.label}", encoded)


def _wrong(parameter: Parameter, value: Any, wanted: str) -> InputError:
    if is_array(value):
        given = f"an array of {value.dtype}"
    elif isinstance(value, np.generic | bytes | ctypes.Structure):
        given = f"a {type(value).__name__} of {len(_bytes_of(value))} bytes"
    else:
        given = f"the {type(value).__name__} {value!r:.40}"
    return InputError(f"{parameter} got {given}; pass {wanted}")


def _spelt(dtype: np.dtype[Any]) -> str:
    return f"{'np' if dtype.type.__module__ == 'numpy' else 'ml_dtypes'}.{dtype.type.__name__}"


def _is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint", "bool"))


def _require_element(parameter: Parameter, x: HostArray) -> None:
    """Pointers to bytes and to unsigned words take anything, since kernels read packed data through them."""
    if (element := parameter.element) is None or element.kind == "u" or element == np.int8:
        return
    holds_codes = _is_integer(x.dtype) and x.item_size == element.itemsize
    if _PAIRS.get(x.dtype, x.dtype) != element.name and not (
        holds_codes and element.name not in _PAIRS.values()
    ):
        raise InputError(
            f"{parameter} got an array of {x.dtype}; convert it to {element.name}, "
            "or view it as that if its bits are meant"
        )


def _scalar(parameter: Parameter, dtype: np.dtype[Any], value: Any) -> bytes:
    takes_integers, wanted = _is_integer(dtype.name), f"{_spelt(dtype)}(...)"
    if isinstance(value, np.generic):  # before Python's numbers, since np.float64 is a float
        if value.dtype == dtype or (
            takes_integers and _is_integer(value.dtype.name) and value.nbytes == dtype.itemsize
        ):
            return value.tobytes()
    elif isinstance(value, int) and takes_integers:
        if value in _range(parameter, dtype):
            return value.to_bytes(dtype.itemsize, "little", signed=value < 0)
        wanted = f"an integer that {dtype.name} holds"
    elif not takes_integers and (isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**53)):
        with np.errstate(over="ignore"):
            rounded = np.array(float(value), dtype)
        # C++ rounds a double to a float in one way. To the narrower types there are several.
        if float(rounded) == value or (isinstance(value, float) and dtype.itemsize >= 4):
            return rounded.tobytes()
    raise _wrong(parameter, value, wanted)


def _range(parameter: Parameter, dtype: np.dtype[Any]) -> range:
    if dtype == np.bool_:
        return range(2)
    limits = np.iinfo(dtype)
    return range(limits.min, limits.max + 1 if parameter.has_known_sign else 2**limits.bits)


def _structure(parameter: Parameter, value: Any) -> bytes:
    """As in CuPy, an array of one element is passed by value too."""
    is_one_element = isinstance(value, np.ndarray) and value.size == 1 and not value.dtype.hasobject
    if (is_one_element or isinstance(value, np.generic | bytes | ctypes.Structure)) and len(
        encoded := _bytes_of(value)
    ) == parameter.size:
        return encoded
    if parameter.c_type.startswith("CUtensorMap"):
        raise _wrong(parameter, value, "zeroulp.TensorMap(array, box)")
    raise _wrong(
        parameter,
        value,
        f"its {parameter.size} bytes as a NumPy scalar or record, a ctypes.Structure or bytes",
    )


def _bytes_of(value: Any) -> bytes:
    return value.tobytes() if isinstance(value, np.generic | np.ndarray) else bytes(value)
