"""The families of kernels, their simulation, and its comparison with a recording from a GPU."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.random_kernels.cooperation import cooperation
from benchmarks.random_kernels.copies import copies
from benchmarks.random_kernels.forms import chained_forms, single_forms
from benchmarks.random_kernels.fusing import fusing
from benchmarks.random_kernels.matrices import mma, wgmma
from benchmarks.random_kernels.writer import HEADER, TARGET, Writer
from zeroulp.simulator.ptx.arguments import Buffer, TiledMap
from zeroulp.simulator.ptx.kernels import Kernel
from zeroulp.simulator.ptx.toolchain import assemble, load_module

FAMILIES: dict[str, tuple[Callable[[str, int], Writer], int]] = {
    "forms": (single_forms, 160),
    "chains": (chained_forms, 200),
    "fusing": (fusing, 1100),
    "cooperation": (cooperation, 120),
    "mma": (mma, 80),
    "wgmma": (wgmma, 160),
    "copies": (copies, 180),
}
"""With each one's share of 2,000 kernels."""
_KERNELS_A_MODULE = 20
"""The disassembler takes half a second to start."""


def written(name: str) -> Writer:
    """A name is a family and a seed, as in `fusing_7`."""
    family, _, seed = name.partition("_")
    return FAMILIES[family][0](name, int(seed))


def names_from(first_seed: int) -> list[str]:
    return [f"{family}_{first_seed + i}" for family, (_, count) in FAMILIES.items() for i in range(count)]


def batches(names: Sequence[str]) -> list[Sequence[str]]:
    return [names[i : i + _KERNELS_A_MODULE] for i in range(0, len(names), _KERNELS_A_MODULE)]


def module_text(writers: Sequence[Writer]) -> str:
    return HEADER + "".join(w.text() for w in writers)


def digests(w: Writer, output: bytes) -> list[str]:
    """One of the kernel and its inputs, and then one for each row of its output."""
    given = repr((w.lines, w.globals, w.attributes, w.map)).encode() + w.input + w.output
    parts = [given, *(output[row.start : row.stop] for row in w.rows)]
    return [hashlib.sha256(part).hexdigest()[:12] for part in parts]


def simulate(kernel: Kernel, w: Writer) -> tuple[bytes, tuple[str, ...]]:
    """Gives the output and the doubts."""
    arrays = []
    for data in (w.input, w.output):
        room = np.zeros(len(data) + 256, np.uint8)
        arrays.append(room[-room.ctypes.data % 256 :][: len(data)])
        arrays[-1][:] = np.frombuffer(data, np.uint8)
    arguments = [Buffer.of_array(name, x) for name, x in zip(("input", "output"), arrays, strict=True)]
    if w.map:
        arguments.append(TiledMap(Buffer.of_array("tensor", arrays[1][w.map.start :]), *w.map[1:]))
    doubts = kernel.doubts + kernel.launch([w.blocks], [w.block_size], arguments)
    return arrays[1].tobytes(), doubts


class Outcome(NamedTuple):
    name: str
    differing: list[str]
    """The labels of the rows that are not the GPU's."""
    doubts: tuple[str, ...]
    opcodes: set[str]
    """Of the program that ran."""


def replay(names: Sequence[str], recording: dict, ptxas: Path | None = None) -> Iterator[Outcome]:
    for batch in batches(names):
        writers = [written(name) for name in batch]
        module = load_module(text := module_text(writers), assemble(text, TARGET, ptxas=ptxas).image)
        if module.assembler != recording["assembler"]:
            raise ValueError(f"the recording is of {recording['assembler']}, but this is {module.assembler}")
        for w in writers:
            output, doubts = simulate(kernel := module.kernel(w.name), w)
            own, *rows = digests(w, output)
            recorded, *wanted = recording["kernels"][w.name].split()
            if own != recorded:
                raise ValueError(f"{w.name} has changed since it was recorded; record it again on a GPU")
            differing = [row.label for row, x, y in zip(w.rows, rows, wanted, strict=True) if x != y]
            yield Outcome(w.name, differing, doubts, {x.opcode for x in kernel.program.statements})
