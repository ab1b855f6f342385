"""One plain launch, seen in further runs before it. Each is undone."""

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import partial

import ml_dtypes
import numpy as np

from zeroulp.conformance.diagnosis.words import first_few
from zeroulp.conformance.inspecting.rounding import OutOfTime, Roundings, measured
from zeroulp.conformance.inspecting.settings import rounding_seconds
from zeroulp.conformance.inspecting.simulated import in_words
from zeroulp.conformance.inspecting.storers import MOST_TENSORS, stored_tensor
from zeroulp.conformance.observe.simulated.session import Call
from zeroulp.conformance.results import StoredTensor
from zeroulp.conformance.verifying.blame import by_line
from zeroulp.conformance.verifying.comparison import Comparison
from zeroulp.conformance.verifying.runs import Run
from zeroulp.conformance.verifying.verdict import Blame
from zeroulp.simulator.errors import KernelError
from zeroulp.simulator.formats import Array, find_format
from zeroulp.simulator.ptx.arguments import Buffer, TiledMap
from zeroulp.simulator.ptx.checks.unwritten import host_bytes
from zeroulp.simulator.ptx.instruments import Instrument
from zeroulp.simulator.ptx.shadows.code import Code
from zeroulp.simulator.ptx.shadows.findings import Setting
from zeroulp.simulator.ptx.shadows.instrument import Shadows
from zeroulp.simulator.ptx.shadows.planes import is_float
from zeroulp.simulator.ptx.traffic.instrument import Traffic

_LONGEST_SECONDS = 20
"""Of one run."""
_MOST_REPEATS, _MOST_PLACES = 8, 3


@dataclass
class Preview:
    traffic: Traffic = field(default_factory=Traffic)
    roundings: Roundings = field(default_factory=Roundings)
    tensors: list[StoredTensor] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def preview(call: Call, seed: int) -> Preview:
    """Whatever goes wrong becomes a note: the launch itself has still to say what it finds."""
    seen = Preview()
    try:
        (repeater := _Repeater(call, seed)).count(seen)
        repeater.split_rounding(seen)
    except OutOfTime:
        seen.notes.append(
            f"The counts are of the launch's first {_LONGEST_SECONDS} s, and the rest is left out."
        )
    except KernelError:
        seen.notes.append("The counts end where it stopped, and the rest is left out.")
    except Exception as error:
        seen.notes.append(f"The rest is left out, after {in_words(error)}")
    return seen


def _array(buffer: Buffer) -> Array | None:
    """Elements of a type that NumPy lacks are taken as codes."""
    if not (x := buffer.elements) or x.size not in (1, 2, 4, 8):
        return None
    known = np.dtype(getattr(ml_dtypes, x.dtype, None) or np.sctypeDict.get(x.dtype, np.void))
    dtype = known if known.itemsize == x.size else np.dtype(f"u{x.size}")
    room = host_bytes(buffer.start, buffer.end)
    return np.ndarray(x.shape, dtype, room, buffer.address - buffer.start, x.strides)


class _Repeater:
    def __init__(self, call: Call, seed: int) -> None:
        self._call, self._seed, self._learnt = call, seed, dict[int, Code]()
        given = [
            x.buffer if isinstance(x, TiledMap) else x for x in call.arguments if not isinstance(x, bytes)
        ]
        self._buffers = [x for x in given if x.is_writable and x.end > x.start]
        spans = {(x.start, x.end) for x in (*given, *call.reachable) if x.is_writable and x.end > x.start}
        rooms = [*(host_bytes(*span) for span in spans), *call.kernel.program.places.memory.bytes.values()]
        self._saved = [(room, room.copy()) for room in rooms]
        self._floats: dict[str, tuple[Array, Array]] = {}
        """The float tensors that it stores into, and which of their elements."""

    @contextmanager
    def _run(self, instrument: Instrument) -> Iterator[None]:
        def on_progress(fraction: float) -> None:
            if time.monotonic() > deadline:
                raise OutOfTime

        call, deadline = self._call, time.monotonic() + _LONGEST_SECONDS
        try:
            with redirect_stdout(io.StringIO()):
                call.kernel.launch(
                    call.grid,
                    call.block,
                    call.arguments,
                    shared_bytes=call.shared_bytes,
                    cluster=call.cluster,
                    reachable=call.reachable,
                    seed=self._seed,
                    instrument=instrument,
                    on_progress=on_progress,
                )
            yield
        finally:
            for room, saved in self._saved:
                if not np.array_equal(room, saved):  # an input may be mapped from a file, to be read only
                    room[:] = saved

    def count(self, seen: Preview) -> None:
        with self._run(seen.traffic):
            for buffer in self._buffers:
                is_stored = seen.traffic.ledger.covering(buffer.start, buffer.end).is_used
                if not is_stored or buffer.is_opaque or (x := _array(buffer)) is None:
                    continue
                if (stored := (marks := seen.traffic.ledger.marks_of(x)) != 0).any():
                    if len(seen.tensors) < MOST_TENSORS:
                        nothing = np.zeros(x.shape, bool)
                        seen.tensors.append(stored_tensor(buffer.name, x, marks, seen.traffic, nothing, None))
                    if is_float(x) and find_format(x.dtype):
                        self._floats[buffer.name] = x, stored
        seen.traffic.ledger.forget()

    def shadowed(self, setting: Setting) -> Run:
        """Its outputs are the elements that it stores. What it reads counts as exact."""
        for _ in range(_MOST_REPEATS):
            shadows = Shadows(setting, self._learnt)
            with self._run(shadows):
                run = Run({}, [], findings=shadows.findings)
                for name, (x, stored) in self._floats.items():
                    run.outputs[name], run.shadows[name] = x[stored], shadows.planes.shadows_of(x)[0][stored]
            if not run.findings.has_misfits:
                break
        return run

    def split_rounding(self, seen: Preview) -> None:
        if not self._floats:
            seen.notes.append("It stores no floats into its arguments, so it has no rounding error to show.")
            return
        try:
            run = self.shadowed(Setting())
        except OutOfTime:
            seen.notes.append(
                f"Its rounding error is left out, as that takes over {_LONGEST_SECONDS} s to find."
            )
            return
        with np.errstate(all="ignore"):
            outputs = [
                Comparison(name, x, run.outputs[name], run.outputs[name], x)
                for name, x in run.shadows.items()
            ]
            seen.summary += (f"{x.name}: rounding error {x.rounding_error:.1e}" for x in outputs)
        if lost := {**run.findings.flips, **run.findings.losses}:
            seen.notes.append(
                f"The unrounded values could not be followed at {first_few(lost, _MOST_PLACES)}, "
                "so the rounding errors may be too small."
            )
        blame = Blame([*run.findings.roundings], partial(by_line, self, outputs))
        seen.roundings = measured(blame, rounding_seconds())
        seen.notes += seen.roundings.notes()
