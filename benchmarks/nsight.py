"""The simulator's wavefronts and sectors against Nsight Compute's, on the same machine code.

    python -m benchmarks.nsight prepare FOLDER    # needs PyTorch and Triton, and no GPU
    python benchmarks/nsight_gpu.py FOLDER        # on an H100
    python -m benchmarks.nsight compare FOLDER    # needs `ncu`, and no GPU

The kernels are those of tests/data/kernels, and the probes. Each instruction whose counts differ is listed,
with the machine instructions that the assembler made of it.
"""

import csv
import ctypes
import json
import runpy
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

import zeroulp
from benchmarks import nsight_probes as probes
from benchmarks.nsight_gpu import OF_INSTRUCTIONS
from zeroulp.conformance.observe.simulated.session import Call
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.arguments import Buffer
from zeroulp.simulator.ptx.assembler.listing import Listing
from zeroulp.simulator.ptx.cubins import Cubin
from zeroulp.simulator.ptx.syntax import Statement
from zeroulp.simulator.ptx.toolchain import disassemble
from zeroulp.simulator.ptx.traffic.instrument import Accesses, Traffic

KERNELS = Path(__file__).parents[1] / "tests" / "data" / "kernels"
COLUMNS = (
    "L1 Wavefronts Shared",
    "L1 Wavefronts Shared Ideal",
    "L2 Theoretical Sectors Global",
    "L2 Theoretical Sectors Global Ideal",
)
"""In the order of the simulator's counts."""
LABELS = dict(zip(OF_INSTRUCTIONS[1:], COLUMNS, strict=True))
"""A report that was made with no section has the metrics' own names."""


class Profiled(NamedTuple):
    """A machine instruction."""

    text: str
    counts: Array


class Simulated(NamedTuple):
    name: str
    description: dict[str, Any]
    cubin: bytes
    accesses: Accesses


def profiled(report: Path, ncu: str | Path = "ncu") -> list[list[Profiled]]:
    """For each launch of one of Nsight Compute's reports."""
    page = [ncu, "--import", report, "--csv", "--page", "source", "--print-units", "base"]
    launches, header = list[list[Profiled]](), list[str]()
    for row in filter(None, csv.reader(subprocess.check_output(page, text=True).splitlines())):
        if row[0] == "Address":
            launches.append([])
            header = [LABELS.get(name, name) for name in row]
        elif row[0].startswith("0x"):
            named = dict(zip(header, row, strict=True))
            counts = [int(named.get(name, "0").replace(",", "").replace("-", "0")) for name in COLUMNS]
            launches[-1].append(Profiled(named["Source"].strip(), np.array(counts)))
    return launches


def _captured(path: Path) -> None:
    with safetensors.safe_open(path.with_suffix(".safetensors"), "pt") as file:
        launch = json.loads(file.metadata()["launch"])
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    inputs = {key.removeprefix("in."): x for key, x in tensors.items() if key.startswith("in.")}
    if launch["kind"] == "triton":
        runpy.run_path(str(path))["run"](**inputs)
        return
    named = {key.removeprefix("out."): x for key, x in tensors.items()} | inputs
    kinds = {"tensor": named.__getitem__, "i32": np.int32, "f32": np.float32}
    arguments = [kinds[kind](value) for x in launch["args"] for kind, value in x.items()]
    kernel = zeroulp.cuda_kernel(KERNELS / launch["source"], launch["kernel"], launch["flags"])
    kernel(launch["grid"], launch["block"], arguments, shared_mem=launch["shared_bytes"])


def _probe(opcode: str) -> None:
    room = np.zeros(probes.ROOM_BYTES, np.uint8)
    zeroulp.cuda_kernel(probes.ptx(opcode), "probe")(1, 32, (probes.table(opcode), room))


def _simulated(name: str, launch: Callable[[], None]) -> Simulated:
    """It must launch once."""
    seen = list[tuple[dict[str, Any], bytes]]()

    def describe(call: Call) -> None:
        arguments = [
            (True, ctypes.string_at(x.address, x.end - x.address).hex())
            if isinstance(x, Buffer)
            else (False, x.hex())
            for x in call.arguments
        ]
        sizes = {
            "grid": (*call.grid, 1, 1)[:3],
            "block": (*call.block, 1, 1)[:3],
            "shared_bytes": call.shared_bytes,
        }
        seen.append(
            ({"name": name, "symbol": call.kernel.symbol, **sizes, "arguments": arguments}, call.kernel.cubin)
        )

    with zeroulp.simulate() as session:
        session.preview, session.instrument = describe, (traffic := Traffic())
        launch()
    ((description, cubin),), (accesses,) = seen, traffic.programs.values()
    return Simulated(name, description, cubin, accesses)


def _all_simulated() -> Iterator[Simulated]:
    for path in sorted(KERNELS.glob("*.py")):
        yield _simulated(path.stem, partial(_captured, path))
    for opcode in probes.OPCODES:
        yield _simulated(f"probe {opcode}", partial(_probe, opcode))


def prepare(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    launches = [*_all_simulated()]
    for x in launches:
        (folder / f"{x.name}.cubin").write_bytes(x.cubin)
    (folder / "launches.json").write_text(json.dumps([x.description for x in launches]))


class Line(NamedTuple):
    """Of the PTX, with both sides' sums."""

    number: int
    statement: Statement | None
    ours: Array
    theirs: Array
    machine_code: str


def _lines(ours: Simulated, theirs: list[Profiled], cubin: Cubin) -> Iterator[Line]:
    symbol, statements = ours.description["symbol"], ours.accesses.program.statements
    if cubin.code(symbol) != Cubin.read(ours.cubin).code(symbol):
        raise SystemExit(f"{ours.name} was profiled with other machine code; prepare and profile it again")
    made, zeros = (
        Listing(disassemble(Cubin.read(ours.cubin))[symbol]).on_line,
        np.zeros(len(COLUMNS), np.int64),
    )
    counted, accesses = defaultdict[int, Array](zeros.copy), dict[int, Statement]()
    for pc, counts in zip(ours.accesses.pcs, ours.accesses.counts, strict=True):
        counted[statements[pc].line] += counts
        accesses[statements[pc].line] = statements[pc]
    for line in sorted({*made, *counted}):
        rows = [
            theirs[x.number] for x in made[line] if x.number < len(theirs) and theirs[x.number].counts.any()
        ]
        total = sum((x.counts for x in rows), zeros)
        yield Line(
            line, accesses.get(line), counted[line], total, "; ".join(x.text for x in rows) or "nothing"
        )


def _is_pattern(line: Line) -> bool:
    return bool(line.statement and line.statement.source.line >= probes.FIRST_LINE)


def compare(folder: Path) -> None:
    """Also leaves Nsight Compute's counts of the probes' patterns there, which the tests have a copy of."""
    print("wavefronts, ideal wavefronts, sectors, ideal sectors: the simulator's against Nsight Compute's")
    patterns = {}
    for ours, theirs in zip(_all_simulated(), profiled(folder / "profile.ncu-rep"), strict=True):
        lines = [*_lines(ours, theirs, Cubin.read((folder / f"{ours.name}.cubin").read_bytes()))]
        if ours.description["symbol"] == "probe":
            lines = [*filter(_is_pattern, lines)]
            patterns[ours.name] = np.array([x.theirs for x in lines], np.uint8)
        print(f"{ours.name}: {sum(x.ours for x in lines)} against {sum(x.theirs for x in lines)}")
        for x in lines:
            if (x.ours != x.theirs).any():
                opcode = x.statement.opcode if x.statement else "no access"
                print(f"    line {x.number}, {opcode}: {x.ours} against {x.theirs} of {x.machine_code}")
    np.savez_compressed(folder / "nsight_probes.npz", **patterns)


if __name__ == "__main__":
    {"prepare": prepare, "compare": compare}[sys.argv[1]](Path(sys.argv[2]))
