"""Where there is a Hopper, each simulated launch is repeated on it, and must leave the same bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from zeroulp.conformance.observe.simulated.session import Call
from zeroulp.conformance.verifying import gpu_launch
from zeroulp.conformance.verifying.gpu_launch import Span
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import Gpu
from zeroulp.device.stand_in import STAND_IN
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.arguments import Buffer, TiledMap
from zeroulp.simulator.ptx.checks.unwritten import host_bytes
from zeroulp.simulator.ptx.forms import FLOATS
from zeroulp.simulator.ptx.kernels import Kernel
from zeroulp.simulator.ptx.syntax import Symbol


def _spans(call: Call) -> dict[Span, list[Buffer]]:
    """Buffers that overlap share one."""
    buffers = [x.buffer if isinstance(x, TiledMap) else x for x in call.arguments if not isinstance(x, bytes)]
    groups: list[list[Buffer]] = []
    for buffer in sorted((x for x in buffers if x.end > x.start), key=lambda x: x.start):
        if groups and buffer.start < max(x.end for x in groups[-1]):
            groups[-1].append(buffer)
        else:
            groups.append([buffer])
    return {(group[0].start, max(x.end for x in group)): group for group in groups}


def _variables(kernel: Kernel) -> dict[str, Array]:
    """Copies. Those that start with addresses keep the GPU's own."""
    declared = kernel.program.linked.module.variables
    pointing = {x.name for x in declared if any(isinstance(value, Symbol) for value in x.initial)}
    return {name: x.copy() for name, x in kernel.program.places.memory.bytes.items() if name not in pointing}


def _depends_on_order(kernel: Kernel) -> bool:
    """Whether it sums floats by atomics, or takes an atomic's result."""
    forms = {tuple(x.parts) for x in kernel.program.statements}
    return any(
        name == "atom" or ((name == "red" or "reduce" in parts) and {*parts} & {*FLOATS, "tensor"})
        for name, *parts in forms
    )


@dataclass
class Twin:
    gpu: Gpu
    equal_launches: int = 0
    differences: list[str] = field(default_factory=list)

    @classmethod
    def find(cls) -> "Twin | None":
        try:
            return None if STAND_IN.get() else cls(gpu_launch.hopper())
        except DeviceUnavailable:
            return None

    @contextmanager
    def __call__(self, call: Call, remarks: list[str]) -> Iterator[None]:
        """A launch that breaks a rule never reaches the GPU."""
        __tracebackhide__ = True
        spans, kernel = _spans(call), call.kernel
        memory = {span: host_bytes(*span).copy() for span in spans}
        variables = _variables(kernel)
        yield
        if call.reachable:
            remarks.append("It has pointers in memory, so it was not run on the GPU.")
            return
        try:
            gpu_launch.launch(self.gpu, call, memory, variables)
        except DeviceUnavailable as error:
            remarks.append(f"It could not be run on the GPU: {error}.")
            return
        except gpu_launch.GpuFault as error:
            self.differences.append(f"{kernel.name:.80} failed on the {self.gpu.name} with {error}")
            return
        differing = [
            f"{count:,} bytes of {group[0].name:.60}"
            for span, group in spans.items()
            if not group[0].is_opaque and (count := np.count_nonzero(memory[span] != host_bytes(*span)))
        ]
        if not differing:
            self.equal_launches += 1
        elif _depends_on_order(kernel):
            remarks.append(f"On the GPU {differing[0]} differ, as the order of its atomics allows.")
        elif remarks:
            remarks.append(f"On the GPU {differing[0]} differ, which may be junk.")
        else:
            self.differences.append(
                f"{kernel.name:.80} gives other bits on the {self.gpu.name} than simulated, in {differing[0]}"
            )
