"""What the checks found, in words."""

from typing import Any

from zeroulp.simulator.ptx.checks.layout import ABSENT_LANE, LOCAL
from zeroulp.simulator.ptx.checks.runs import Run
from zeroulp.simulator.ptx.checks.state import LANE_BITS, PC_BITS, WARP_BITS, Hazard
from zeroulp.simulator.ptx.state import SHARED_START

_WAITS = {
    "wgmma": "wgmma.wait_group",
    "bulk_group": "cp.async.bulk.wait_group",
    "mbarrier::complete_tx::bytes": "a wait on its mbarrier",
    "async": "cp.async.wait_group",
}
"""For a part of an opcode, what ends such an access."""


def _fields(actor: int) -> tuple[int, int, int, int]:
    """Its cluster, warp, lane and instruction."""
    rest, after_pc = divmod(actor, 1 << PC_BITS)
    rest, lane = divmod(rest, 1 << LANE_BITS)
    return *divmod(rest, 1 << WARP_BITS), lane, after_pc - 1


def pc_of(actor: int) -> int:
    return _fields(actor)[3]


def _coordinates(number: int, sizes: tuple[int, ...]) -> tuple[int, int, int]:
    return number % sizes[0], number // sizes[0] % sizes[1], number // sizes[0] // sizes[1]


class Words:
    def __init__(self, run: Run) -> None:
        self._run, self._machine = run, run.machine
        self.kernel = f"{run.machine.program.linked.entry.name:.80}"

    def line(self, pc: int) -> str:
        program = self._machine.program
        return program.linked.module.place(program.statements[pc])

    def _block(self, cluster: int, rank: int) -> tuple[int, ...]:
        geometry = self._machine.geometry
        counts = tuple(all // each for all, each in zip(geometry.grid, geometry.cluster, strict=True))
        places = _coordinates(cluster, counts), geometry.cluster, _coordinates(rank, geometry.cluster)
        return tuple(outer * size + inner for outer, size, inner in zip(*places, strict=True))

    def thread(self, actor: int) -> str:
        cluster, warp, lane, _ = _fields(actor)
        rank, index = divmod(warp, self._machine.launch.warps)
        thread = _coordinates(index << LANE_BITS | lane, self._machine.geometry.block)
        return f"thread {thread} of block {self._block(cluster, rank)}"

    def does(self, actor: int, deed: str) -> str:
        return (
            f"{self.thread(actor)} {deed}, at {self.line(pc_of(actor))}"
            if actor
            else f"another thread {deed}"
        )

    def byte(self, plane: int, offset: int) -> str:
        launch = self._machine.launch
        if plane == LOCAL:
            return f"byte {offset % launch.local_bytes:,} of its local memory"
        if plane < 0:
            owner = f" of the block of rank {-1 - plane}" if launch.blocks > 1 else ""
            return f"byte {offset - SHARED_START:,} of shared memory{owner}"
        host = self._run.tensors[plane].plane.start + offset
        region = next(x for x in self._machine.memory.regions if x.host <= host < x.host + x.size)
        return f"byte {host - region.host:,} of {region.name}"

    def unwritten_read(self, finding: Any, is_junk: bool) -> str:
        if finding.plane == ABSENT_LANE:
            source = f"from lane {finding.offset}, which takes no part in the shuffle"
        else:
            state = "holds junk" if is_junk else "nothing has written"
            source = f"{self.byte(finding.plane, finding.offset)}, which {state}"
        return f"{self.kernel}: {self.does(finding.reader, f'reads {source}')}"

    def race(self, finding: Any, earlier: int) -> list[str]:
        """`earlier` is the actor of the first access."""
        if finding.hazard == Hazard.TWO_WRITES:
            deeds = [(earlier, "writes it"), (finding.later, "writes another value")]
            deeds += [(finding.reader, "then reads it")] if finding.reader else []
        elif finding.hazard == Hazard.WRITE_THEN_READ:
            deeds = [(earlier, "writes it"), (finding.reader, "reads it")]
        else:
            deeds = [(earlier, "reads it"), (finding.later, "writes it")]
        return [
            f"{self.kernel}: a race on {self.byte(finding.plane, finding.offset)}:",
            *(f"  {self.does(*deed)}" for deed in deeds),
            f"Nothing orders the two. {self._remedy(deeds[0][0], deeds[1][0])}".strip(),
        ]

    def _remedy(self, one: int, other: int) -> str:
        if not one:
            return ""
        parts = self._machine.program.statements[pc_of(one)].parts
        if wait := next((wait for part, wait in _WAITS.items() if part in parts), None):
            return f"The first is asynchronous: it needs {wait}, and then a barrier if the threads differ."
        (cluster, warp, _, pc), (other_cluster, other_warp, _, other_pc) = _fields(one), _fields(other)
        warps = self._machine.launch.warps
        if cluster != other_cluster:
            return "Between blocks that takes a release and an acquire, with a barrier on each side."
        if warp // warps != other_warp // warps:
            return "Between the blocks of a cluster that takes barrier.cluster or an mbarrier."
        if warp != other_warp:
            return "Between warps that takes a barrier, such as __syncthreads() or tl.debug_barrier()."
        return "They are lanes of one store." if pc == other_pc else "Lanes that diverged need __syncwarp()."
