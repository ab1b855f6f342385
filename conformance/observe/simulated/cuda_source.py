"""A user's CUDA C++, compiled by NVRTC as nvcc would compile it."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from zeroulp.conformance.observe.simulated.compiling import LINE_TABLE, compiler
from zeroulp.conformance.observe.simulated.cuda_headers import include_folders, standard_headers
from zeroulp.conformance.observe.simulated.cuda_text import without_host_functions
from zeroulp.device.compiler import Compiled, run_nvrtc
from zeroulp.simulator.errors import InputError

TYPE_PROBE = "zeroulp_type_of"
"""The mangled name of this template spells a kernel's parameters out, even where the kernel is extern "C"."""
_PRELUDE = f"#include <math.h>\ntemplate <class> __global__ void {TYPE_PROBE}() {{}}\n"
_TAKES_A_VALUE = re.compile(
    r"-[IDU]|-X(ptxas|compiler)|--?(arch|gpu-architecture|std|gencode|generate-code|include|pre-include"
    r"|include-path|define-macro|maxrregcount|ptxas-options|ftz|fmad|prec-div|prec-sqrt)"
)
_WITHOUT_EFFECT = re.compile(
    r"-O\d|-Xcompiler=.*|--?(cubin|ptx|c|g|expt-relaxed-constexpr|(expt-)?extended-lambda)"
)
"""Options of nvcc that NVRTC lacks, and that change no device code."""
_TARGET = re.compile(
    r"(?:-arch|--gpu-architecture|-gencode|--generate-code)=(?:arch=)?(?:sm|compute)_(\w+).*"
)
_ERROR = re.compile(
    r"^(?:(.*?)\((\d+)\): )?(?:nvrtc: |ptxas.*? )?(?:\w+ )?(?:error|fatal)[^:\n]*: .*(?:\n  .*)?",
    re.MULTILINE,
)
_NAME_LOOKUP = "__nv_name_map"
"""What NVRTC calls the file in which it looks up names."""
_SHOWN_ERRORS = 3


class NoSuchName(InputError):
    """The source compiles, but the name is no one function of it."""


@dataclass(frozen=True)
class Source:
    text: str
    file: str = "kernel.cu"

    @classmethod
    def of(cls, source: str | os.PathLike[str]) -> "Source":
        """A single line that ends in .cu, .cuh or .ptx is a path."""
        if not isinstance(source, str | os.PathLike):
            raise InputError(
                f"source is {type(source).__name__}, but must be CUDA C++ or PTX text, or a path"
            )
        if isinstance(source, str) and not re.fullmatch(r"[^\n{;]*\.(cuh?|ptx)", source):
            return cls(source.rstrip("\0"))
        try:
            return cls(
                Path(source).read_text(encoding="utf-8-sig", errors="replace"), os.path.abspath(source)
            )
        except OSError as error:
            raise InputError(f"{source}: {error.strerror}") from None

    @property
    def is_ptx(self) -> bool:
        return bool(re.search(r"^\s*\.version\s+\d", self.text, re.MULTILINE))


def compile_source(source: Source, names: Sequence[str], options: Sequence[str]) -> Compiled:
    """Its `symbols` are, for each name in turn, the kernel's and that of the kernel's type."""
    compiler()
    if "\0" in source.text:
        raise InputError(f"{source.file} is binary, but must be CUDA C++ or PTX text")
    expressions = [x for name in names for x in (name, f"{TYPE_PROBE}<decltype({name})>")]
    text, flags = source.text, [*_flags(options), "--pre-include=zeroulp_prelude.h"]

    def attempt(*more: str) -> Compiled:
        sources = {**standard_headers(), "zeroulp_prelude.h": _PRELUDE, source.file: text}
        return run_nvrtc(source.file, sources, [*flags, *more], expressions)

    while not (compiled := attempt()).ptx:
        lines = {int(x[2]) for x in _ERROR.finditer(compiled.log) if x[1] == source.file}
        text, before = without_host_functions(text, " ".join(names), lines), text
        if text == before:
            break
    # What is left may be constexpr functions, or members, that are marked for neither side.
    if not compiled.ptx and not (compiled := attempt("--device-as-default-execution-space")).ptx:
        raise _error(source, compiled.log)
    return compiled


def _flags(options: Sequence[str]) -> list[str]:
    """nvcc's options as NVRTC spells them, with the target last."""
    flags, targets = [], []
    for option in _joined(options):
        if target := _TARGET.fullmatch(option):
            targets.append(target[1])
        elif not _WITHOUT_EFFECT.fullmatch(option):
            flags.append(option)
    if len(set(targets)) > 1:
        raise InputError(
            f"the options name the targets {', '.join(targets):.80}; keep one, such as -arch=sm_90a"
        )
    folders = (f"-I{folder}" for folder in include_folders())
    return [*flags, *folders, LINE_TABLE, f"--gpu-architecture=sm_{targets[0] if targets else '90a'}"]


def _joined(options: Sequence[str]) -> Iterator[str]:
    """Each option with its value, in one word."""
    if isinstance(options, str):
        options = shlex.split(options)
    if not isinstance(options, Sequence) or not all(isinstance(x, str | os.PathLike) for x in options):
        raise InputError(
            f'options is {options!r:.80}, but must be strings, such as ("--use_fast_math", "-DN=4")'
        )
    words = map(os.fspath, options)
    for word in words:
        name, *value = word.split(maxsplit=1) or [""]
        if _TAKES_A_VALUE.fullmatch(name):
            word = f"{name}{'' if len(name) == 2 else '='}{value[0] if value else next(words, '')}"
        if word:
            yield word


def _error(source: Source, log: str) -> InputError:
    found = list(_ERROR.finditer(log))
    errors = [x[0] for x in found if x[1] != _NAME_LOOKUP]
    if found and not errors:
        return NoSuchName(found[0][0].partition("error: ")[2].partition("\n")[0])
    lines = [
        f"{line:.240}"
        for error in errors[:_SHOWN_ERRORS] or [log.strip()[-400:]]
        for line in error.split("\n")
    ]
    if len(errors) > _SHOWN_ERRORS:
        lines.append(f"and {len(errors) - _SHOWN_ERRORS} more")
    if errors and errors[-1].partition("\n  ")[2].lstrip().startswith("#"):
        lines.append(
            "Give a header's folder as options=('-I', FOLDER). If only host code needs it, remove it."
        )
    return InputError("\n".join([f"{Path(source.file).name} does not compile with {compiler()}:", *lines]))
