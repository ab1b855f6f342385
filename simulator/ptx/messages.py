"""What went wrong in a launch, in words; and what its threads print."""

import ctypes
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from zeroulp.simulator.errors import KernelError
from zeroulp.simulator.ptx.faults import RULES, Rule
from zeroulp.simulator.ptx.jit.values import LANES
from zeroulp.simulator.ptx.machine import Machine
from zeroulp.simulator.ptx.memory import finder
from zeroulp.simulator.ptx.running import Halt
from zeroulp.simulator.ptx.state import SHARED_START, TAG_SHIFT, Block, Cluster, Warp
from zeroulp.simulator.ptx.syntax import PtxError

_MOST_PLACES, _MOST_TEXT, _MOST_PRINTED = 4, 4096, 1 << 20
_EXCHANGES = ("shfl", "vote", "match", "redux")
_CONVERSION = re.compile(r"%([-+ #0]*\d{0,3}(?:\.\d{0,3})?)(hh|h|ll|l|z)?([diuoxXcspfFeEgGaA%])")


def _block_id(warp: Any) -> tuple[int, ...]:
    return tuple(Block.on_host(warp.block).id)


def _thread(machine: Machine, warp: Any, lane: int) -> str:
    x, y, _ = machine.geometry.block
    number = warp.index * LANES + lane
    return f"thread {(number % x, number // x % y, number // x // y)} of block {_block_id(warp)}"


def _place(machine: Machine, pc: int) -> str:
    return machine.program.linked.module.place(machine.program.statements[pc])


def _where(machine: Machine, address: int) -> str:
    regions, tag = machine.memory.regions, address % 2**64 >> TAG_SHIFT
    if 0 < tag < len(regions):
        region = regions[tag]
        return f"at byte {address - region.start:,} of {region.name}, which has {region.size:,}"
    return (
        f"at {address % 2**64:#x}, which is in no tensor that it was given"
        if address
        else "through a null pointer"
    )


def _read(warp: Any, lane: int, address: int, size: int) -> bytes:
    """Empty if the kernel may not read there."""
    cluster = Cluster.on_host(warp.cluster)
    fault = bytes(cluster.fault)
    host = finder("generic").from_python()(ctypes.addressof(warp), lane, address, size, 0)
    cluster.fault = type(cluster.fault).from_buffer_copy(fault)
    return ctypes.string_at(host, size) if host > 0 else b""


def _text(warp: Any, lane: int, address: int) -> str:
    found = bytearray()
    while len(found) < _MOST_TEXT and (byte := _read(warp, lane, address + len(found), 1)).strip(b"\0"):
        found += byte
    return found.decode(errors="replace")


def error_of(machine: Machine, halt: Halt) -> Exception:
    name = f"{machine.program.linked.entry.name:.80}"
    if halt.outcome >= 0 and (pcs := _split_exchange(machine, halt)):
        return PtxError(
            f"{name} cannot be simulated: lanes of a warp would have to meet in two branches, at "
            f"{_place(machine, pcs[0])} and at {_place(machine, pcs[1])}; move that out of the branches"
        )
    if halt.outcome >= 0:
        return KernelError(
            "deadlock", "\n".join([f"{name}: no thread can go on, and these wait:", *_waits(machine, halt)])
        )
    fault = Cluster.on_host(halt.clusters[0]).fault
    rule, warp, address = RULES[fault.code], Warp.on_host(fault.warp), fault.address_used
    words = rule.words.format(
        address=address,
        size=fault.size_used,
        where=_where(machine, address),
        shared=f"{(address + 2**31) % 2**32 - 2**31 - SHARED_START:,}",
        shared_size=f"{machine.launch.shared_end - SHARED_START:,}",
        message=_text(warp, fault.lane, address) if rule is Rule.ASSERTION else "",
    )
    text = f"{_thread(machine, warp, fault.lane)} {words}, at {_place(machine, fault.pc)}"
    return (
        KernelError(rule.kind, f"{name}: {text}")
        if rule.kind
        else PtxError(f"{name} cannot be simulated: {text}")
    )


def _split_exchange(machine: Machine, halt: Halt) -> list[int]:
    """Like shuffles or votes at which lanes of one warp wait apart. A GPU may pair those, and go on."""
    for warp in (warp for cluster in halt.clusters for warp in machine.warps(cluster)):
        by_opcode: dict[str, list[int]] = defaultdict(list)
        for pc in sorted({warp.pcs[lane] for lane in range(LANES) if (warp.live & warp.parked) >> lane & 1}):
            if (statement := machine.program.statements[pc]).parts[0] in _EXCHANGES:
                by_opcode[statement.opcode].append(pc)
        for pcs in by_opcode.values():
            if len(pcs) > 1:
                return pcs
    return []


def _waits(machine: Machine, halt: Halt) -> Iterator[str]:
    by_place: dict[int, list[tuple[Any, int]]] = defaultdict(list)
    for cluster in sorted(halt.clusters, key=lambda x: Cluster.on_host(x).index):
        for warp in machine.warps(cluster):
            for lane in (lane for lane in range(LANES) if warp.live >> lane & 1):
                has_passed = (warp.blocked & ~warp.voted | warp.dozing & -warp.polled) >> lane & 1
                by_place[warp.pcs[lane] - has_passed].append((warp, lane))
    for pc, threads in list(by_place.items())[:_MOST_PLACES]:
        others = f" and {len(threads) - 1:,} more" if len(threads) > 1 else ""
        yield f"  {_thread(machine, *threads[0])}{others}, at {_place(machine, pc)}"
    if len(by_place) > _MOST_PLACES:
        yield f"  and others, at {len(by_place) - _MOST_PLACES} more places"


class Printer:
    """Serves `printf`. As on a GPU the text comes when the launch ends, and its buffer has a limit."""

    def __init__(self, machine: Machine) -> None:
        self._texts: dict[int, list[str]] = defaultdict(list)
        self._size = 0
        self._hook = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(self._print)
        machine.launch.print_hook = ctypes.cast(self._hook, ctypes.c_void_p).value

    @property
    def text(self) -> str:
        """By block."""
        cut = "[more was printed than the buffer holds]\n" if self._size >= _MOST_PRINTED else ""
        return "".join(text for index in sorted(self._texts) for text in self._texts[index]) + cut

    def _print(self, address: int, lane: int, template: int, values: int) -> int:
        warp, offset = Warp.on_host(address), 0

        def converted(match: re.Match[str]) -> str:
            nonlocal offset
            flags, length, letter = match.groups()
            if letter == "%":
                return letter
            size = 8 if letter in "spfFeEgGaA" or length in ("l", "ll", "z") else 4
            offset += -offset % size + size
            raw = _read(warp, lane, values + offset - size, size).ljust(size, b"\0")
            whole = int.from_bytes(raw, "little", signed=letter in "di")
            if letter in "sp":
                return f"%{flags}s" % (_text(warp, lane, whole) if letter == "s" else hex(whole))
            if letter in "fFeEgGaA":
                (number,) = struct.unpack("<d", raw)
                return str(number.hex() if letter in "aA" else f"%{flags}{letter}" % number)
            return f"%{flags}{letter}" % (whole & 0xFF if letter == "c" else whole)

        if self._size < _MOST_PRINTED:
            text = _CONVERSION.sub(converted, _text(warp, lane, template))
            self._texts[Cluster.on_host(warp.cluster).index].append(text)
            self._size += len(text)
        return 0
