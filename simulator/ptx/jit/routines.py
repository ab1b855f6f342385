"""Functions that are compiled when first needed. Each takes some milliseconds, so none is stored on disk."""

import ctypes
import inspect
import itertools
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding, ir

from zeroulp.simulator.ptx.jit.control import give
from zeroulp.simulator.ptx.jit.records import Record
from zeroulp.simulator.ptx.jit.values import BUILDER, S64, Number, Value, as_value

_LOCK = threading.RLock()
_NUMBERS = itertools.count()
_UNCOMPILED: list[str] = []
"""Those that are written. They are compiled together, which is quicker."""


def _signature(arguments: int) -> Any:
    return ir.FunctionType(S64.in_llvm(), [S64.in_llvm()] * arguments)


def call_at(address: Number, *arguments: "Number | Record") -> Value:
    builder = BUILDER.get()
    function = builder.inttoptr(as_value(address).llvm, _signature(len(arguments)).as_pointer())
    words = [x.address if isinstance(x, Record) else as_value(x).to(S64) for x in arguments]
    return Value(builder.call(function, [x.llvm for x in words]), S64)


class Routine:
    """A compiled function of 64-bit integers and records, as its annotations say. By default it gives 0."""

    def __init__(self, body: Callable[..., None]) -> None:
        self._body, self.__doc__ = body, body.__doc__
        self._kinds = [x.annotation for x in inspect.signature(body).parameters.values()]
        self._name, self._text = f"routine{next(_NUMBERS)}", ""

    def write(self) -> None:
        """Run its body on symbolic values, unless that is done."""
        with _LOCK:
            if not self._text:
                self._text = self._written()
                _UNCOMPILED.append(self._text)

    @property
    def address(self) -> Value:
        """For another routine to keep, or to call."""
        self.write()
        builder = BUILDER.get()
        declared = builder.module.globals.get(self._name)
        function = declared or ir.Function(builder.module, _signature(len(self._kinds)), self._name)
        return Value(builder.ptrtoint(function, S64.in_llvm()), S64)

    def __call__(self, *arguments: "Number | Record") -> Value:
        """From another routine."""
        return call_at(self.address, *arguments)

    def compiled(self) -> int:
        """The address of its machine code."""
        with _LOCK:
            self.write()
            if _UNCOMPILED:
                _compile(_UNCOMPILED)
                _UNCOMPILED.clear()
            return int(_compiler()[1].get_function_address(self._name))

    def from_python(self) -> Callable[..., int]:
        """It takes addresses for records, and releases the GIL."""
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(self._kinds))(self.compiled())

    def _written(self) -> str:
        module = ir.Module()
        function = ir.Function(module, _signature(len(self._kinds)), self._name)
        function.attributes.add("nounwind")
        builder = ir.IRBuilder(function.append_basic_block("entry"))
        builder.branch(start := function.append_basic_block("start"))
        builder.position_at_end(start)
        outer = BUILDER.set(builder)
        try:
            words = (Value(x, S64) for x in function.args)
            self._body(*(x if kind is Value else kind(x) for x, kind in zip(words, self._kinds, strict=True)))
            give()
            builder.unreachable()
        finally:
            BUILDER.reset(outer)
        return str(module)


@cache
def widens_halves() -> bool:
    """Whether this CPU has an instruction that makes a float32 of an f16."""
    features = binding.get_host_cpu_features()
    return bool(features.get("f16c") or features.get("neon"))


@cache
def _compiler() -> tuple[Any, Any]:
    """LLVM's description of this CPU, and the engine that owns all machine code."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    return machine, binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def _compile(texts: list[str]) -> None:
    (machine, engine), (module, *others) = _compiler(), map(binding.parse_assembly, texts)
    for other in others:
        module.link_in(other)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    engine.add_module(module)
    engine.finalize_object()
