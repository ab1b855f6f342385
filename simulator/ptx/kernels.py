"""The executor's entry: a module of PTX, its kernels, and their launches."""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from zeroulp.simulator.architectures import find_architecture
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.oracles import thread_count
from zeroulp.simulator.ptx.arguments import Argument, Buffer, Memory
from zeroulp.simulator.ptx.decisions import Disassembly, apply_decisions, doubts_of_values
from zeroulp.simulator.ptx.instruments import Instrument, Rules
from zeroulp.simulator.ptx.linking import link
from zeroulp.simulator.ptx.machine import Geometry, Machine, Sizes
from zeroulp.simulator.ptx.messages import Printer, error_of
from zeroulp.simulator.ptx.parser import parse
from zeroulp.simulator.ptx.program import Program, assemble
from zeroulp.simulator.ptx.running import run
from zeroulp.simulator.ptx.syntax import PtxError, Variable
from zeroulp.simulator.ptx.variables import ModuleMemory, Places

_MEASURED = "hopper"


@dataclass(frozen=True)
class Kernel:
    program: Program
    target: str
    doubts: tuple[str, ...]
    """Why its bits may not be a GPU's, each as a sentence."""
    assembler: str = ""
    """Whose decisions it follows, such as `ptxas 13.0.88`."""
    cubin: bytes = field(default=b"", repr=False)
    symbol: str = ""
    """Its name in the cubin."""
    registers: int = 0
    """Of a thread, if the cubin says."""
    watched: dict[Rules, Program] = field(default_factory=dict, compare=False, repr=False)

    @property
    def name(self) -> str:
        return self.program.linked.entry.name

    @property
    def parameters(self) -> list[Variable]:
        return self.program.places.parameters

    def launch(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[Argument],
        *,
        shared_bytes: int = 0,
        cluster: Sequence[int] = (),
        reachable: Sequence[Buffer] = (),
        seed: int = 0,
        instrument: Instrument | None = None,
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> tuple[str, ...]:
        """Run it to its end, or raise `KernelError`. Gives the doubts that only these values raise.

        The grid counts blocks. `reachable` are buffers to which the host put pointers in memory or in a
        structure. The seed picks the order of warps and of blocks.
        """
        if len(arguments) != len(self.parameters):
            raise InputError(
                f"{self.name:.80} takes {len(self.parameters)} arguments, but got {len(arguments)}"
            )
        cluster = cluster or self.program.linked.entry.attributes.get("reqnctapercluster", ())
        sizes = _three("grid", grid), _three("block", block), _three("cluster", cluster)
        geometry = Geometry(*sizes, shared_bytes, self.registers)
        geometry.check(self.program)
        program = self._watched_by(instrument.rules) if instrument else self.program
        machine = Machine(program, geometry, Memory(self.program.places, arguments, reachable), seed)
        printer = Printer(machine)
        with instrument.watching(machine) if instrument else nullcontext():
            halt = run(machine, 1 if machine.is_serial else thread_count(), on_progress)
        sys.stdout.write(printer.text)
        if halt:
            raise error_of(machine, halt)
        return doubts_of_values(program.linked, machine.launch.doubted_lines)

    def _watched_by(self, rules: Rules) -> Program:
        if rules not in self.watched:
            self.watched[rules] = assemble(self.program.linked, self.program.places, self.program.arch, rules)
        return self.watched[rules]


def _three(name: str, sizes: Sequence[int]) -> Sizes:
    if len(sizes) > 3:
        raise InputError(f"the {name} has {len(sizes)} sizes, but may have at most three")
    x, y, z, *_ = *sizes, 1, 1, 1
    return x, y, z


class Module:
    """`listing` gives, for a kernel's name, nvdisasm's text of the code that these lines were assembled to.

    Without it the PTX runs as it is written, which is not what a GPU does where the assembler fuses.
    """

    def __init__(self, text: str, listing: Callable[[str], Disassembly] | None) -> None:
        self.syntax, self._listing = parse(text), listing
        self.assembler, self.cubin, self.registers = "", b"", dict[str, int]()
        target = self.syntax.target
        self._arch = find_architecture(target) or ""
        if self._arch not in ("ampere", "ada", _MEASURED):
            raise PtxError(f"the PTX is for {target or 'no target':.20}; compile it for sm_80 to sm_90a")
        self.memory, self._kernels = ModuleMemory(self.syntax), dict[str, Kernel]()

    def kernel(self, name: str) -> Kernel:
        """An instruction that is not modelled is refused here, before anything runs."""
        if name not in self._kernels:
            linked, target = link(self.syntax, name), self.syntax.target
            doubts = apply_decisions(linked, partial(self._listing, name)) if self._listing else []
            if self._arch != _MEASURED:
                doubts.append(
                    f"The bits of {target} are unmeasured: all but its tensor core is taken from an H100."
                )
            self._kernels[name] = Kernel(
                assemble(linked, Places(linked, self.memory), self._arch),
                target,
                tuple(doubts),
                self.assembler,
                self.cubin,
                name,
                self.registers.get(name, 0),
            )
        return self._kernels[name]
