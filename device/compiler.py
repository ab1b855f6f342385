"""CUDA source to cubin with NVRTC. It needs no GPU, so CI compiles exactly what a GPU would run.

CuPy's own compiler is not used: it appends `-ftz=true` and a target that lacks `wgmma`.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from zeroulp.device.errors import INSTALL_HINT, DeviceUnavailable

SOURCES = Path(__file__).parent / "cuda"
PORTABLE = "sm_80"
"""A target with no suffix is the oldest that a kernel runs on. It is compiled for the GPU at hand."""
_FLAGS = ("--std=c++17", "--ftz=false", "--fmad=false", "--prec-div=true", "--prec-sqrt=true")
_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Kernel:
    """One `extern "C"` function of a file in `cuda/`, with the macros that configure it."""

    file: str
    name: str
    defines: tuple[tuple[str, int | str], ...] = ()
    target: str = "sm_90a"

    @property
    def flags(self) -> tuple[str, ...]:
        macros = (f"-D{name}={value}" for name, value in self.defines)
        return (f"--gpu-architecture={self.target}", *_FLAGS, *macros)

    @property
    def sources(self) -> dict[str, str]:
        """The text of its file, and of every header that this includes."""
        texts, pending = {}, [self.file]
        while pending:
            if (name := pending.pop()) not in texts:
                texts[name] = (SOURCES / name).read_text(encoding="utf-8")
                pending += _INCLUDE.findall(texts[name])
        return texts


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceUnavailable(f"NVRTC is not installed; {INSTALL_HINT}") from error
    return nvrtc


def compiler_version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"NVRTC {major}.{minor}"


@dataclass(frozen=True)
class Compiled:
    """After an error there is only the log."""

    log: str
    ptx: str = ""
    cubin: bytes = b""
    symbols: tuple[str, ...] = ()
    """The mangled name of each C++ expression that was asked for."""


def run_nvrtc(
    file: str, sources: Mapping[str, str], flags: Sequence[str], expressions: Sequence[str] = ()
) -> Compiled:
    """Compile one of the sources. The others are headers that it may include."""
    nvrtc, names = _nvrtc(), [name for name in sources if name != file]
    headers = [sources[name].encode() for name in names], [name.encode() for name in names]
    _, program = nvrtc.nvrtcCreateProgram(sources[file].encode(), file.encode(), len(names), *headers)

    def product(kind: str) -> bytes:
        room = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1] or 0)
        if room:
            getattr(nvrtc, f"nvrtcGet{kind}")(program, room)
        return bytes(room)

    try:
        for expression in expressions:
            nvrtc.nvrtcAddNameExpression(program, expression.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = product("ProgramLog").decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            return Compiled(log)
        symbols = tuple(nvrtc.nvrtcGetLoweredName(program, x.encode())[1].decode() for x in expressions)
        return Compiled(log, product("PTX").decode(errors="replace").rstrip("\0"), product("CUBIN"), symbols)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_cubin(kernel: Kernel) -> tuple[bytes, str]:
    """The cubin, and the compiler's log with its report of registers and spills."""
    compiled = run_nvrtc(kernel.file, kernel.sources, (*kernel.flags, "--ptxas-options=-v"))
    if not compiled.cubin:
        raise DeviceUnavailable(f"{compiler_version()} could not compile {kernel.file}:\n{compiled.log}")
    return compiled.cubin, compiled.log


def cubin_path(kernel: Kernel) -> Path:
    """The kernel's cubin in the disk cache, which is keyed by source, headers, flags and compiler."""
    key = hashlib.sha256(repr((kernel.sources, kernel.flags, compiler_version())).encode()).hexdigest()
    path = cache_folder() / f"{key}.cubin"
    if not path.exists():
        cubin, _ = compile_cubin(kernel)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(cubin)
        os.replace(partial.name, path)
    return path


@cache
def cache_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("ZEROULP_CACHE_DIR") or Path(user_cache, "zeroulp"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return Path(tempfile.mkdtemp(prefix="zeroulp-"))
    return folder
