"""`zeroulp.cuda_kernel`: a kernel in CUDA C++ or PTX, which runs on the CPU."""

import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zeroulp.conformance.observe.simulated.cuda_arguments import Arguments
from zeroulp.conformance.observe.simulated.cuda_signature import demangled, parameters_of, plain_name
from zeroulp.conformance.observe.simulated.cuda_source import TYPE_PROBE, NoSuchName, Source, compile_source
from zeroulp.conformance.observe.simulated.cuda_text import parameter_names
from zeroulp.conformance.observe.simulated.cupy_memory import allocations
from zeroulp.conformance.observe.simulated.host_arrays import host_array
from zeroulp.conformance.observe.simulated.session import current_session
from zeroulp.device.stand_in import STAND_IN
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.arguments import Buffer
from zeroulp.simulator.ptx.kernels import Module
from zeroulp.simulator.ptx.parser import parse
from zeroulp.simulator.ptx.syntax import Module as Syntax
from zeroulp.simulator.ptx.toolchain import load_module

Sizes = int | Sequence[int]


class CudaKernel:
    """Call it as CuPy's `RawKernel`, with NumPy arrays or CPU tensors."""

    def __init__(self, module: Module, symbol: str, function: str, names: Sequence[str] = ()) -> None:
        self.name, self._module, self._kernel = plain_name(symbol), module, module.kernel(symbol)
        self.parameters = parameters_of(self._kernel.parameters, function, names)
        self._kernel.program.linked.entry.name = self.name  # for errors and records

    def __repr__(self) -> str:
        return f"<simulated kernel {self.name}({', '.join(x.declaration for x in self.parameters)})>"

    @in_default_mode
    def __call__(
        self,
        grid: Sizes,
        block: Sizes,
        args: Sequence[Any],
        *,
        shared_mem: int = 0,
        cluster: Sizes = (),
        reachable: Sequence[Any] = (),
    ) -> None:
        """Run it to its end. The grid counts blocks, and `shared_mem` is the dynamic part, in bytes.

        `reachable` are further arrays, to which a structure or a table among the arguments points.
        """
        __tracebackhide__ = True
        arguments = Arguments(self.name, self.parameters, args)
        if not isinstance(reachable, tuple | list):
            raise InputError(f"reachable is a {type(reachable).__name__}, but must be a tuple of arrays")
        further = [
            x if isinstance(x, Buffer) else host_array(f"reachable[{i}]", x).buffer
            for i, x in enumerate(reachable)
        ]
        (shared_bytes,) = _sizes("shared_mem", [shared_mem])
        current_session().launch(
            self._kernel,
            _sizes("grid", grid),
            _sizes("block", block),
            arguments.values,
            shared_bytes=shared_bytes,
            cluster=_sizes("cluster", cluster),
            reachable=[*arguments.reachable, *further, *(allocations() if STAND_IN.get() else ())],
        )

    def variable(self, name: str, dtype: DTypeLike = np.uint8) -> Array:
        """The memory of a `__constant__` or `__device__` variable, as a flat array to write or to read."""
        room = _variable(self._module, name)
        if room.size % np.dtype(dtype).itemsize:
            raise InputError(f"{name} has {room.size} bytes, which is no array of {np.dtype(dtype)}")
        return room.view(dtype)


def _variable(module: Module, name: str) -> Array:
    known = {plain_name(x): room for x, room in module.memory.bytes.items() if "$" not in x}
    if name not in known:
        raise InputError(f"there is no variable {name!r:.60}; there are: {', '.join(known) or 'none':.300}")
    return known[name]


def _sizes(name: str, sizes: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, sizes if np.iterable(sizes) else [sizes]))
    except TypeError:
        raise InputError(f"{name} is {sizes!r:.60}, but takes only integers") from None


class CudaModule:
    """One compilation, whose kernels share its variables. Templates are instantiated for `names`."""

    @in_default_mode
    def __init__(self, source: str | os.PathLike[str], names: Sequence[str], options: Sequence[str]) -> None:
        __tracebackhide__ = True
        self._code, self._symbols = Source.of(source), dict[str, tuple[str, str]]()
        if not self._code.is_ptx:
            self._module = self._compiled([name for name in names if not name.startswith("_Z")], options)
        elif options:
            raise InputError("PTX is compiled already, and takes no options; leave them out")
        else:
            self._module = load_module(self._code.text)

    def _compiled(self, names: Sequence[str], options: Sequence[str]) -> Module:
        code = self._code
        try:
            compiled = compile_source(code, names, options)
        except NoSuchName as error:
            known = _kernels(parse(compile_source(code, (), options).ptx))
            raise InputError(
                f"{' or '.join(names):.80} names no one kernel: {error!s:.200}. {_choices(known)}"
            ) from None
        pairs = zip(compiled.symbols[::2], compiled.symbols[1::2], strict=True)
        self._symbols = dict(zip(names, pairs, strict=True))
        module = load_module(compiled.ptx, compiled.cubin or None)
        files = module.syntax.files  # NVRTC has given text the path of a file in the working folder
        files |= {number: code.file for number, path in files.items() if path == os.path.abspath(code.file)}
        module.syntax.texts[code.file] = code.text
        return module

    @in_default_mode
    def kernel(self, name: str) -> CudaKernel:
        __tracebackhide__ = True
        symbol, probe = self._symbols.get(name, ("", ""))
        if symbol not in _kernels(self._module.syntax):
            return _found_in(self._module, name)
        function = demangled(probe).removesuffix(">()")
        return CudaKernel(self._module, symbol, function, parameter_names(self._code.text, name))

    def variable(self, name: str) -> Array:
        return _variable(self._module, name)


def cuda_kernel(source: str | os.PathLike[str], name: str, options: Sequence[str] = ()) -> CudaKernel:
    """Compile a kernel for an H100, to run it on the CPU with that GPU's bits.

    `source` is CUDA C++ or PTX, as text or a path. `name` is as a launch in C++ would have it, such as
    `"scale<float, 128>"`. `options` are nvcc's, and so are the defaults.
    """
    __tracebackhide__ = True
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InputError(f"name is {name!r:.60}, but must be the kernel's name")
    return CudaModule(source, [name], options).kernel(name)


def _kernels(syntax: Syntax) -> list[str]:
    return [x.name for x in syntax.functions.values() if x.is_entry and TYPE_PROBE not in x.name]


def _found_in(module: Module, name: str) -> CudaKernel:
    known, wanted = _kernels(module.syntax), name.replace(" ", "")
    found = [symbol for symbol in known if wanted in (symbol, plain_name(symbol).replace(" ", ""))]
    if len(found) != 1:
        raise InputError(f"{name:.80} names no one kernel. {_choices(known)}")
    return CudaKernel(module, found[0], demangled(found[0]))


def _choices(symbols: Sequence[str]) -> str:
    """Overloads are told apart by their mangled names."""
    names = [plain_name(symbol) for symbol in symbols]
    listed = ", ".join(x if names.count(x) == 1 else symbol for x, symbol in zip(names, symbols, strict=True))
    return (
        f'The source has: {listed or "none":.400}. A template needs its arguments, as in "scale<float, 128>".'
    )
