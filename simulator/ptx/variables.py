"""The places of a kernel's parameters and variables."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.linking import Linked
from zeroulp.simulator.ptx.operands import FormError
from zeroulp.simulator.ptx.special_registers import GRID_BARRIER
from zeroulp.simulator.ptx.state import LOCAL_WINDOW, MAX_SEGMENTS, SHARED_START, SHARED_WINDOW, TAG_SHIFT
from zeroulp.simulator.ptx.syntax import Immediate, Module, PtxError, Special, Symbol, Variable, leaves

PARAMETERS = 1
"""The segment of a launch's parameters. Those of the module's variables follow, and then the tensors'."""
_MAX_PARAMETER_BYTES, _MAX_LOCAL_BYTES = 32_764, 512 << 10


class Region(NamedTuple):
    """Memory that a kernel may use."""

    name: str
    start: int
    """As the kernel addresses it."""
    host: int
    size: int
    is_writable: bool


def aligned_zeros(size: int) -> Array:
    room = np.zeros(size + 1024, np.uint8)
    return room[-room.ctypes.data % 1024 :][:size]


def _laid_out(variables: Iterable[Variable], start: int = 0) -> tuple[dict[str, int], int]:
    """Their offsets, and where the last one ends."""
    offsets, end = {}, start
    for variable in variables:
        offsets[variable.name] = end = end + -end % variable.alignment
        end += variable.size
    return offsets, end


class ModuleMemory:
    """The variables in global and constant memory, which keep their values from launch to launch."""

    def __init__(self, module: Module) -> None:
        variables = [x for x in module.variables if x.space in ("global", "const")]
        if len(variables) > MAX_SEGMENTS // 2:
            raise PtxError(
                f"the PTX has {len(variables):,} global variables, and at most {MAX_SEGMENTS // 2:,} fit"
            )
        self.bytes = {x.name: aligned_zeros(x.size) for x in variables}
        self.regions = [
            Region(
                x.name,
                PARAMETERS + 1 + i << TAG_SHIFT,
                self.bytes[x.name].ctypes.data,
                x.size,
                x.space == "global",
            )
            for i, x in enumerate(variables)
        ]
        self.addresses = {region.name: region.start for region in self.regions}
        for variable in variables:
            initial = b"".join(self._encoded(variable, value) for value in variable.initial)
            self.bytes[variable.name][: len(initial)] = np.frombuffer(initial, np.uint8)

    def _encoded(self, variable: Variable, value: object) -> bytes:
        size = variable.item_size
        match value:
            case Symbol(name, offset):  # a function's address is 0: none can be called through it
                code = self.addresses.get(name, 0) + offset
            case Immediate(code, float_bits) if variable.type in ("f32", "f64") and float_bits != 8 * size:
                number = (
                    np.array(code, f"u{float_bits // 8}").view(f"f{float_bits // 8}") if float_bits else code
                )
                with np.errstate(over="ignore"):
                    return bytes(np.array(number, f"f{size}").tobytes())
            case Immediate(code):
                pass
            case _:
                raise PtxError(f"the first value of {variable.name:.60} is neither a number nor an address")
        return int(code % 256**size).to_bytes(size, "little")


class Places:
    """Of one kernel. Dynamic shared memory follows the static."""

    def __init__(self, linked: Linked, memory: ModuleMemory) -> None:
        self.memory, entry = memory, linked.entry
        self.parameters = [x for x in entry.parameters if isinstance(x, Variable)]
        self.parameter_offsets, self.parameter_bytes = _laid_out(self.parameters)
        operands = [x for s in linked.statements for operand in s.operands for x in leaves(operand)]
        used = {x.name for x in operands if isinstance(x, Symbol)}
        self.has_grid_barrier = any(isinstance(x, Special) and x.name in GRID_BARRIER for x in operands)
        variables = [x for x in (*linked.module.variables, *linked.variables.values()) if x.name in used]
        shared = [x for x in variables if x.space == "shared"]
        self._shared, end = _laid_out((x for x in shared if x.size), SHARED_START)
        self.static_shared_bytes = end - SHARED_START
        self.dynamic_shared_start = end + -end % max([16, *(x.alignment for x in shared if not x.size)])
        self._shared |= {x.name: self.dynamic_shared_start for x in shared if not x.size}
        self._local, end = _laid_out(x for x in variables if x.space == "local")
        self.local_bytes = end + -end % 16
        if self.local_bytes > _MAX_LOCAL_BYTES or self.parameter_bytes > _MAX_PARAMETER_BYTES:
            raise PtxError(
                f"{entry.name:.80} has {self.local_bytes:,} bytes of local memory "
                f"and {self.parameter_bytes:,} of parameters, "
                f"but a GPU allows {_MAX_LOCAL_BYTES:,} and {_MAX_PARAMETER_BYTES:,}"
            )

    def address(self, name: str, is_generic: bool) -> int:
        """A local one is always generic too, since a function's parameter may be used as either."""
        if name in self._shared:
            return self._shared[name] | (SHARED_WINDOW if is_generic else 0)
        if name in self._local:
            return self._local[name] | LOCAL_WINDOW
        if name in self.parameter_offsets:
            return self.parameter_offsets[name] | PARAMETERS << TAG_SHIFT
        if name not in self.memory.addresses:
            raise FormError(f"{name.partition('#')[0]:.60} is no variable that the PTX declares")
        return self.memory.addresses[name]
