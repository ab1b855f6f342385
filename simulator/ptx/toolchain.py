"""NVIDIA's assembler and disassembler, from their wheels. They need no driver and no host compiler."""

import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

from zeroulp.simulator.errors import InputError, ToolUnavailable
from zeroulp.simulator.ptx.cubins import Cubin
from zeroulp.simulator.ptx.decisions import Disassembly
from zeroulp.simulator.ptx.kernels import Module
from zeroulp.simulator.ptx.syntax import PtxError

_WHEELS = {"ptxas": "nvidia-cuda-nvcc", "nvdisasm": "nvidia-cuda-nvdisasm"}
_PROCESSORS = ("x86_64", "aarch64")
_TIME_LIMIT_SECONDS = 600
_COMPLAINT = re.compile(r"^ptxas (?:.*?, line (\d+); )?(?:error|fatal) *: (.*)", re.MULTILINE)
_SECTION = re.compile(r"^\s*\.section\s+\.text\.([^,\s]+),.*", re.MULTILINE)


def load_module(ptx: str, cubin: bytes | None = None) -> Module:
    """The PTX, ready to run as the cubin has it. With no cubin it is assembled here, as nvcc would."""
    require_tools()
    ptx = ptx.rstrip("\0")
    # The parser goes first, as it refuses damaged and oversized text at once.
    module = Module(ptx, lambda kernel: code.disassembly(kernel))
    target = module.syntax.target
    code = _MachineCode(ptx, target, assemble(ptx, target) if cubin is None else Cubin.read(cubin))
    module.assembler, module.cubin = code.cubin.assembler, code.cubin.image
    module.registers = code.cubin.registers
    return module


def require_tools() -> None:
    """Raises `ToolUnavailable` unless kernels can be simulated here."""
    for name in _WHEELS:
        tool(name)


@cache
def tool(name: str) -> Path:
    if sys.platform != "linux" or platform.machine() not in _PROCESSORS:
        raise ToolUnavailable(
            f"simulating a kernel needs NVIDIA's tools for Linux on {' or '.join(_PROCESSORS)}, and this is "
            f"{platform.system()} on {platform.machine()}; use a Linux container or WSL"
        )
    if path := _installed(_WHEELS[name], name):
        return path
    raise ToolUnavailable(
        f'simulating a kernel needs NVIDIA\'s {name}; in the zeroulp checkout run: pip install ".[simulate]"'
    )


def _installed(wheel: str, name: str) -> Path | None:
    try:
        files = metadata.files(wheel) or []
    except metadata.PackageNotFoundError:
        return None
    paths = (Path(file.locate()) for file in files if file.name == name)
    return next((path for path in paths if path.is_file()), None)


def _run(program: Path, *arguments: str, folder: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [program, *arguments],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_LIMIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            f"{program.name} took over {_TIME_LIMIT_SECONDS} s; make the kernel smaller"
        ) from None
    except OSError as error:
        raise ToolUnavailable(f"{program} does not start ({error.strerror}); install it again") from error


def assemble(ptx: str, target: str, options: Sequence[str] = (), ptxas: Path | None = None) -> Cubin:
    """With a line table, which changes no machine code."""
    with tempfile.TemporaryDirectory(prefix="zeroulp-") as folder:
        Path(folder, "k.ptx").write_bytes(ptx.encode(errors="replace"))
        flags = "-lineinfo", f"--gpu-name={target}", *options
        done = _run(ptxas or tool("ptxas"), *flags, "k.ptx", "-o", "k.cubin", folder=folder)
        if not done.returncode:
            return Cubin.read(Path(folder, "k.cubin").read_bytes())
    if found := _COMPLAINT.search(done.stderr):
        place = f"line {found[1]} of the PTX" if found[1] else "the PTX"
        raise PtxError(f"ptxas refuses {place}: {found[2]:.300}")
    raise PtxError(f"ptxas failed on the PTX with status {done.returncode}: {done.stderr.strip():.300}")


def disassemble(cubin: Cubin) -> dict[str, str]:
    """The listing of each kernel, with every instruction's line in the PTX."""
    with tempfile.TemporaryDirectory(prefix="zeroulp-") as folder:
        Path(folder, "k.cubin").write_bytes(cubin.image)
        done = _run(tool("nvdisasm"), "-c", "-gp", "--no-dataflow", "k.cubin", folder=folder)
    if done.returncode:
        raise InputError(
            f"nvdisasm cannot read the cubin of {cubin.assembler} ({done.stderr.strip():.200}); "
            f"try: pip install --upgrade {_WHEELS['nvdisasm']}"
        )
    _, *parts = _SECTION.split(done.stdout)
    return dict(zip(parts[::2], parts[1::2], strict=True))


class _MachineCode:
    """A cubin, which is disassembled only when a kernel of it leaves something to the assembler."""

    def __init__(self, ptx: str, target: str, cubin: Cubin) -> None:
        self._ptx, self._target, self.cubin = ptx, target, cubin
        self._listings: dict[bytes, dict[str, str]] = {}

    def disassembly(self, kernel: str) -> Disassembly:
        if (code := self.cubin.code(kernel)) is None:
            raise InputError(
                f"the cubin has no kernel {kernel:.80}; give the one that this PTX was assembled to"
            )
        for cubin in self._with_line_tables():
            if cubin.code(kernel) == code:
                return Disassembly(self._listing(cubin, kernel))
        guess = assemble(self._ptx, self._target)
        doubt = (
            f"The cubin has no line table for this PTX, so what is fused was read from {guess.assembler}, "
            "whose machine code differs; compile with line information."
        )
        return Disassembly(self._listing(guess, kernel), (doubt,))

    def _with_line_tables(self) -> Iterator[Cubin]:
        """The cubin itself, or else what each assembler at hand makes of the PTX."""
        if self.cubin.has_lines_of(self._ptx):
            yield self.cubin
        for ptxas in filter(None, (_installed("triton", "ptxas"), tool("ptxas"))):
            for options in ((), ("--fmad=false",)):
                try:
                    yield assemble(self._ptx, self._target, options, ptxas)
                except PtxError:  # it is older than the PTX
                    break

    def _listing(self, cubin: Cubin, kernel: str) -> str:
        if cubin.image not in self._listings:
            self._listings[cubin.image] = disassemble(cubin)
        return self._listings[cubin.image][kernel]
