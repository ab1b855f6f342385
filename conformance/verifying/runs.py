"""Calling a kernel and its reference, each time on new copies of the inputs."""

import inspect
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from zeroulp.conformance.diagnosis.words import first_few
from zeroulp.conformance.observe.simulated.block import simulate
from zeroulp.conformance.observe.simulated.session import (
    Launch,
    Session,
    UncertainBitsWarning,
    current_session,
    opened,
)
from zeroulp.conformance.verifying import numpy_kernel, numpy_reference
from zeroulp.conformance.verifying.gpu_twin import Twin
from zeroulp.conformance.verifying.habits import Habits
from zeroulp.conformance.verifying.survey import is_widened
from zeroulp.conformance.verifying.values import (
    arrays_in,
    copied,
    held,
    in_float64,
    output_arrays,
    tensors_of,
)
from zeroulp.simulator.errors import InputError, KernelError
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.ptx.instruments import Instrument
from zeroulp.simulator.ptx.places import Place
from zeroulp.simulator.ptx.shadows.code import Code
from zeroulp.simulator.ptx.shadows.findings import Findings, Setting
from zeroulp.simulator.ptx.shadows.instrument import Shadows
from zeroulp.simulator.ptx.shadows.planes import is_float

PLAIN_POISON, SHADOW_POISON = 0xFF, 0xFE
"""What new tensors hold, in a run without shadows and in one with them. The first is a NaN in any format."""
_POSITIVE_POISON = 0x7B
"""A large number in any format. A maximum would discard both of the others."""
_MOST_REPEATS = 8
_MOST_PLACES = 3


@dataclass
class Expected:
    outputs: dict[str, Array]
    """With the inputs that the reference changed."""
    changed_inputs: list[str]
    habits: Habits


@dataclass
class Run:
    outputs: dict[str, Array]
    launches: list[Launch]
    changed_inputs: list[str] = field(default_factory=list)
    """Those that are no output."""
    shadows: dict[str, Array] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    read: set[int] = field(default_factory=set)
    """The addresses of the storages that it used."""
    outside_tensors: dict[int, tuple[Place, float]] = field(default_factory=dict)
    """As in `Habits`."""
    empty_arrays: list[Place] = field(default_factory=list)
    """The calls of `np.empty`, whose memory the checks do not know."""


def _input_label(name: str) -> str:
    return f"the input {name}"


def _overlaps(x: Array, others: dict[str, Array]) -> bool:
    """Whether one of them covers it."""
    start, end = byte_bounds(x)
    return any(
        x.size <= y.size and byte_bounds(y)[0] <= start and end <= byte_bounds(y)[1] for y in others.values()
    )


def _changed(before: dict[str, Array], after: dict[str, Array], outputs: dict[str, Array]) -> list[str]:
    """The inputs that have other values now, and are no outputs."""

    def differ(old: Array, new: Array) -> bool:
        if new.dtype.names:
            return any(differ(old[field], new[field]) for field in new.dtype.names)
        with np.errstate(invalid="ignore"):
            if is_widened(old, new):
                return False
            old = old.astype(new.dtype, copy=False)
            return not (np.array_equal(bits(old), bits(new)) or np.array_equal(old, new, is_float(new)))

    kept = (name for name in before if name in after)
    return [
        name for name in kept if differ(before[name], after[name]) and not _overlaps(after[name], outputs)
    ]


def _require_names(whose: str, function: Callable[..., Any], inputs: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (ValueError, TypeError):  # compiled code may not tell
        return
    try:
        signature.bind(**inputs)
    except TypeError as error:
        raise InputError(
            f"the {whose} must take the inputs by name ({', '.join(inputs):.200}), but: {error}"
        ) from None


class Trial:
    """A kernel with its inputs. It takes the settings of a `simulate()` round it."""

    def __init__(self, kernel: Callable[..., Any], inputs: dict[str, Any]) -> None:
        _require_names("kernel", kernel, inputs)
        self._kernel, self.inputs = kernel, copied(inputs)
        outer = current_session()
        self._seed, self._autotune, self._checks = outer.seed, outer.autotune, outer.checks
        self.twin = Twin.find()
        self._learnt: dict[int, Code] = {}
        self._has_torch = "torch" in sys.modules
        self._has_numpy = any(isinstance(x, np.ndarray) for _, x in held(self.inputs)) or not self._has_torch
        self._compared_inputs: list[str] = []

    @contextmanager
    def _simulating(self, is_first: bool = False) -> Iterator[Session]:
        """Every run draws the same random numbers, and the caller's generators are left as they were."""
        with ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            if self._has_torch:
                stack.enter_context(sys.modules["torch"].random.fork_rng([]))
            autotune, checks = self._autotune, self._checks and is_first
            if not is_first:
                autotune = "first" if autotune == "all" else autotune
                stack.enter_context(warnings.catch_warnings(action="ignore", category=UncertainBitsWarning))
            stack.enter_context(opened(Session()))  # a script lists the verdict, and not these launches
            yield stack.enter_context(simulate(seed=self._seed, autotune=autotune, checks=checks))

    def expected(self, reference: Callable[..., Any]) -> Expected:
        __tracebackhide__ = True
        _require_names("reference", reference, self.inputs)
        found = self._expected(reference, reads_numpy=self._has_numpy)
        if found.habits.leaves_torch and not self._has_numpy:  # reading is too slow to do for nothing
            return self._expected(reference, reads_numpy=True)
        return found

    def _expected(self, reference: Callable[..., Any], reads_numpy: bool) -> Expected:
        __tracebackhide__ = True
        inputs, habits = in_float64(self.inputs), Habits()
        with self._simulating() as session, ExitStack() as stack:
            if self._has_torch:
                from zeroulp.conformance.verifying import torch_reference

                stack.enter_context(torch_reference.widening(habits))
            if reads_numpy:
                stack.enter_context(numpy_reference.reading(habits))
            try:
                given = reference(**inputs)
            except Exception as error:
                error.add_note("The reference raised this. It gets its floats as float64, and they stay so.")
                raise
        if session.launches:
            raise InputError(
                f"the reference launches {session.launches[0].kernel:.80}, but must be plain "
                "PyTorch or NumPy; give the kernel first, and then the reference"
            )
        outputs, before, after = output_arrays("reference", given), arrays_in(self.inputs), arrays_in(inputs)
        for name, x in outputs.items():
            if is_float(x) and x.itemsize < 8:
                habits.rounds = habits.rounds or Place(f"its output {name:.60}, which is {x.dtype}")
        self._compared_inputs = _changed(before, after, outputs)
        outputs |= {_input_label(name): after[name] for name in self._compared_inputs}
        return Expected(outputs, self._compared_inputs, habits)

    def _call(self, inputs: dict[str, Any], instrument: Instrument | None, poison: int, mode: Any) -> Run:
        __tracebackhide__ = True
        is_first, empty_arrays = instrument is None and poison == PLAIN_POISON, list[Place]()
        with self._simulating(is_first) as session, ExitStack() as stack:
            if instrument:
                session.instrument = instrument
            elif is_first:
                session.twin = self.twin
            if mode:
                stack.enter_context(mode)
            if self._has_numpy:
                stack.enter_context(numpy_kernel.poisoning(poison, empty_arrays))
            given = self._kernel(**inputs)
        after = arrays_in(inputs)
        changed = {_input_label(name): after[name] for name in self._compared_inputs if name in after}
        outputs = output_arrays("kernel", given) | changed
        return Run(outputs, session.launches, empty_arrays=empty_arrays)

    def plain(self, instrument: Instrument | None = None, mode: Any = None) -> Run:
        """By default with the checks for races and for memory that was never written.

        `mode` watches PyTorch's operations, and must poison new tensors too.
        """
        __tracebackhide__ = True
        inputs = copied(self.inputs)
        if self._has_torch and not mode:
            from zeroulp.conformance.verifying.torch_kernel import Poisoning

            mode = Poisoning(PLAIN_POISON)
        run, before = self._call(inputs, instrument, PLAIN_POISON, mode), arrays_in(self.inputs)
        run.changed_inputs = _changed(before, arrays_in(inputs), run.outputs)
        return run

    def refuse_junk(self, plain: Run) -> None:
        """For outputs that change with what `np.empty` leaves in memory."""
        __tracebackhide__ = True
        if not (self._checks and plain.empty_arrays):
            return
        for name, x in self._call(copied(self.inputs), None, _POSITIVE_POISON, None).outputs.items():
            if not np.array_equal(bits(x), bits(plain.outputs[name])):
                places = first_few(dict.fromkeys(plain.empty_arrays), _MOST_PLACES)
                raise KernelError(
                    "uninitialised",
                    f"{name:.60} changes with the unwritten memory from np.empty, at {places}",
                )

    def shadowed(self, setting: Setting) -> Run:
        __tracebackhide__ = True
        for _ in range(_MOST_REPEATS):
            if not (run := self._shadowed_once(setting)).findings.has_misfits:
                break
        return run

    def _shadowed_once(self, setting: Setting) -> Run:
        __tracebackhide__ = True
        shadows, inputs, mode = Shadows(setting, self._learnt), copied(self.inputs), None
        if self._has_torch:
            from zeroulp.conformance.verifying.torch_kernel import Following

            mode = Following(SHADOW_POISON, shadows, tensors_of(inputs))
        host = numpy_kernel.HostWrites(shadows, arrays_in(inputs).values()) if self._has_numpy else None
        run = self._call(inputs, host or shadows, SHADOW_POISON, mode and mode.following())
        run.findings, run.read = shadows.findings, shadows.planes.starts()
        if mode:
            run.read, run.outside_tensors = run.read | mode.read, mode.outside_tensors
            run.findings.losses |= {
                place: None for x, place in mode.given_to_numpy if not _overlaps(x, run.outputs)
            }
        for name, x in run.outputs.items():
            if host and is_float(x):
                host.check(byte_bounds(x), Place(f"NumPy's work on {name:.60} after the last launch"))
            run.shadows[name], is_lost = shadows.planes.shadows_of(x)
            if is_lost:
                run.findings.losses[Place(f"the store of {name:.60}")] = None
        return run
