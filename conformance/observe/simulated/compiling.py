"""CUDA C++ to a module that the executor runs, through NVRTC and a cache on disk."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache

import msgspec

from zeroulp.conformance.files import write_atomically
from zeroulp.device.compiler import Compiled, Kernel, cache_folder, compiler_version, run_nvrtc
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.simulator.errors import ToolUnavailable
from zeroulp.simulator.ptx.kernels import Module
from zeroulp.simulator.ptx.toolchain import load_module, require_tools

LINE_TABLE = "-lineinfo"
"""It changes no machine code, and lets an error name its line of source."""
_KEPT_MODULES = 8


def compiler() -> str:
    """Its name and version. Raises `ToolUnavailable` unless CUDA C++ can be simulated here."""
    require_tools()
    try:
        return compiler_version()
    except DeviceUnavailable:
        raise ToolUnavailable(
            'simulating a kernel needs NVRTC; in the zeroulp checkout run: pip install ".[simulate]"'
        ) from None


def module_of(kernel: Kernel) -> Module:
    """One of our kernels, compiled with the flags that a GPU gets."""
    return _loaded(_compile_cached(kernel.file, kernel.sources, (*kernel.flags, LINE_TABLE)))


@lru_cache(_KEPT_MODULES)
def _loaded(compiled: Compiled) -> Module:
    return load_module(compiled.ptx, compiled.cubin)


def _compile_cached(file: str, sources: Mapping[str, str], flags: Sequence[str]) -> Compiled:
    key = hashlib.sha256(repr((file, sources, flags, compiler())).encode()).hexdigest()
    path = cache_folder() / f"{key}.msgpack"
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=Compiled)
    except (OSError, msgspec.DecodeError):
        compiled = run_nvrtc(file, sources, flags)
    if not compiled.cubin:
        raise DeviceUnavailable(f"{compiler()} could not compile {file}:\n{compiled.log}")
    write_atomically(path, msgspec.msgpack.encode(compiled))
    return compiled
