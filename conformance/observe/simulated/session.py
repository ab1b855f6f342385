"""A session of simulated launches: its seed, and a record of each launch."""

import inspect
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeAlias

from zeroulp.conformance.observe.simulated.host_arrays import host_array
from zeroulp.conformance.observe.simulated.progress import progress
from zeroulp.conformance.observe.simulated.watching import note_doubts, watched_launch
from zeroulp.simulator.errors import InputError, KernelError, KernelErrorKind
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import Array
from zeroulp.simulator.ptx.arguments import Argument, Buffer
from zeroulp.simulator.ptx.checks.inquiry import Checks
from zeroulp.simulator.ptx.checks.unwritten import UNWRITTEN
from zeroulp.simulator.ptx.instruments import Instrument
from zeroulp.simulator.ptx.kernels import Kernel

Autotune: TypeAlias = Literal["first", "all"] | Mapping[str, Any]


class UncertainBitsWarning(UserWarning):
    """A simulated kernel's bits may not be a GPU's, and the message says why."""


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, ...]
    """In blocks."""
    block: tuple[int, ...]
    target: str
    assembler: str
    """The one whose decisions were followed."""
    configuration: dict[str, object]
    """What an autotuner chose, if there was one."""
    seconds: float
    doubts: tuple[str, ...]
    """Why its bits may not be a GPU's."""
    error: str | None
    """Why it did not finish."""
    broken_rule: KernelErrorKind | None
    """The `kind`, if that was a `KernelError`."""
    remarks: tuple[str, ...] = ()
    """What the checks found that did no harm."""


class Call(NamedTuple):
    """What a launch is given."""

    kernel: Kernel
    grid: Sequence[int]
    block: Sequence[int]
    arguments: Sequence[Argument]
    shared_bytes: int
    cluster: Sequence[int]
    reachable: Sequence[Buffer]


@dataclass(eq=False)
class Session:
    """What `with zeroulp.simulate() as run:` gives."""

    seed: int = 0
    """Picks the order of warps and of blocks."""
    autotune: Autotune = "first"
    launches: list[Launch] = field(default_factory=list)
    keeps_launches: bool = field(default=True, repr=False)
    instrument: Instrument | None = field(default=None, repr=False)
    """It takes the place of the checks."""
    checks: bool = True
    """Whether races and unwritten memory are looked for."""
    twin: Callable[[Call, list[str]], AbstractContextManager[None]] | None = field(default=None, repr=False)
    """It is entered round each launch, to repeat it elsewhere, and gets the launch's remarks."""
    preview: Callable[[Call], None] | None = field(default=None, repr=False)
    """It is called before each launch, and leaves memory as it found it."""
    inner_launches: list[Launch] | None = field(default=None, repr=False)
    """If it is a list, each `simulate()` block within this one adds its launches to it as it ends."""
    checker: Checks = field(default_factory=Checks, init=False, repr=False)
    _warned: set[tuple[str, tuple[str, ...]]] = field(default_factory=set, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.seed, Integral):
            raise InputError(f"seed is {self.seed!r:.40}, but must be an integer")
        if not isinstance(self.checks, bool):
            raise InputError(f"checks is {self.checks!r:.40}, but must be True or False")

    @property
    def is_checked(self) -> bool:
        return self.checks and self.instrument is None

    def unwritten(self, array: Any) -> Array:
        """For each element of a tensor from `torch.empty`, whether it is unwritten, or made from such."""
        x = host_array("the array", array)
        return UNWRITTEN.elements(x.buffer, x.item_size, x.shape, x.strides)

    @in_default_mode
    def launch(
        self,
        kernel: Kernel,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[Argument],
        *,
        shared_bytes: int = 0,
        cluster: Sequence[int] = (),
        reachable: Sequence[Buffer] = (),
        configuration: Mapping[str, object] | None = None,
    ) -> None:
        """Run a kernel as `Kernel.launch` does. `configuration` only goes into the record."""
        __tracebackhide__ = True
        self._warn(kernel.name, kernel.doubts)
        call = Call(kernel, grid, block, arguments, shared_bytes, cluster, reachable)
        if self.preview:
            self.preview(call)
        started, failure, broken_rule = time.perf_counter(), None, None
        remarks: list[str] = []
        doubts_of_values: set[str] = set()
        twin = self.twin(call, remarks) if self.twin else nullcontext()
        try:
            with watched_launch(), twin, progress(kernel.name) as show:

                def start(instrument: Instrument | None) -> None:
                    doubts = kernel.launch(
                        grid,
                        block,
                        arguments,
                        shared_bytes=shared_bytes,
                        cluster=cluster,
                        reachable=reachable,
                        seed=int(self.seed),
                        instrument=instrument,
                        on_progress=show,
                    )
                    doubts_of_values.update(doubts)

                if self.is_checked:
                    self.checker.launch(kernel.name, start, remarks)
                else:
                    start(self.instrument)
        except BaseException as error:
            failure = str(error) or type(error).__name__
            broken_rule = error.kind if isinstance(error, KernelError) else None
            raise
        finally:
            if self.keeps_launches:
                record = Launch(
                    kernel=kernel.name,
                    grid=tuple(grid),
                    block=tuple(block),
                    target=kernel.target,
                    assembler=kernel.assembler,
                    configuration=dict(configuration or {}),
                    seconds=time.perf_counter() - started,
                    doubts=(*kernel.doubts, *sorted(doubts_of_values)),
                    error=failure,
                    broken_rule=broken_rule,
                    remarks=tuple(remarks),
                )
                self.launches.append(record)
        self._warn(kernel.name, tuple(sorted(doubts_of_values)))

    def doubt_last_launch(self, doubt: str) -> None:
        last = self.launches[-1]
        self.launches[-1] = replace(last, doubts=(*last.doubts, doubt))
        self._warn(last.kernel, (doubt,))

    def _warn(self, kernel: str, doubts: tuple[str, ...]) -> None:
        note_doubts(kernel, doubts)
        if doubts and (kernel, doubts) not in self._warned:
            message = f"{kernel:.80} may not give a GPU's bits. {' '.join(doubts)}"
            warnings.warn(message, UncertainBitsWarning, stacklevel=_callers_level())
            # Only now: where warnings are errors, every launch must raise.
            self._warned.add((kernel, doubts))


def _callers_level() -> int:
    """The `stacklevel` of the nearest code that is neither ours nor Triton's."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("zeroulp", "triton"):
        frame, level = frame.f_back, level + 1
    return level


_DEFAULT = Session(keeps_launches=False)
_open: list[Session] = []
"""For the whole process, as Triton's driver is: a thread that a block starts is inside it."""


def current_session() -> Session:
    """That of the innermost block. Outside any it has the seed 0, and keeps no records."""
    return _open[-1] if _open else _DEFAULT


@contextmanager
def opened(session: Session) -> Iterator[Session]:
    """Make a session the current one."""
    _open.append(session)
    try:
        yield session
    finally:
        _open.remove(session)
