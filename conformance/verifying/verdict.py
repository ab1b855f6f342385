"""What `verify` gives."""

import linecache
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from zeroulp.conformance.observe.simulated.session import Launch
from zeroulp.simulator.ptx.places import Place
from zeroulp.simulator.ptx.shadows.findings import Rounding

Status = Literal["right", "wrong", "undecided"]
_WORDS = {"right": "right", "wrong": "wrong", "undecided": "cannot tell"}
_MOST_LINES = 6


@dataclass(frozen=True)
class LineError:
    """What the roundings of one source line, to one format, do to one output."""

    file: str
    line: int
    format: str
    output: str
    error: float
    """Root mean square, over the reference's."""
    share: float
    """Of the variance of the output's whole rounding error."""
    is_final: bool
    """It is the rounding to the output's own format."""

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        kind = f"to {self.format}{', its own format' if self.is_final else ''}"
        place = f"{Place(self.file, self.line)}  {self.text:.100}".rstrip()
        return f"{self.error:.1e} of {self.output} ({max(self.share, 0):4.0%}) {kind}: {place}"


class Blame(NamedTuple):
    roundings: list[Rounding]
    """In the order in which the kernel met them."""
    measure: Callable[[list[Rounding]], list[LineError]]
    """It runs the kernel once for each that it is given."""


@dataclass(frozen=True)
class Storer:
    """What last wrote an element. The fields from `kernel` on are for a launch's thread."""

    kind: Literal["thread", "atomic", "tma", "pytorch", "host", "nothing"]
    """`host` is for code that cannot be watched, such as NumPy's."""
    file: str | None = None
    line: int | None = None
    kernel: str | None = None
    launch: int | None = None
    """Its index in the verdict's `launches`."""
    block: tuple[int, ...] | None = None
    thread: tuple[int, ...] | None = None
    warp: int | None = None
    lane: int | None = None

    def __str__(self) -> str:
        if not self.file:
            return {
                "host": "stored by: the host's code, after a launch had stored it",
                "nothing": "stored by: no launch, and no operation of PyTorch's",
            }[self.kind]
        place = Place(self.file, self.line or 0)
        if self.kind == "pytorch":
            return f"stored by: PyTorch, at {place}"
        how = {"thread": "stored by", "atomic": "last updated by", "tma": "stored with TMA by"}[self.kind]
        thread = f"thread {self.thread} of block {self.block} (warp {self.warp}, lane {self.lane})"
        return f"{how}: {thread} of {self.kernel:.80}, at {place}"


@dataclass(frozen=True)
class Difference:
    """Some elements of an output that are off in one way, and the worst of them."""

    kind: Literal["unwritten", "not_finite", "beyond_bound"]
    count: int
    place: str
    index: tuple[int, ...]
    got: float
    shadow: float
    reference: float
    stored_by: Storer | None = None
    """That of the worst."""


@dataclass(frozen=True)
class Output:
    name: str
    shape: tuple[int, ...]
    dtype: str
    residual: float
    """The largest distance of a shadow from the reference, over the largest reference."""
    bound: float
    """The most that the residual may be, likewise. Each element has its own, and this is the largest."""
    rounding_error: float
    """The kernel's values against their shadows: root mean square, over the reference's."""
    differences: tuple[Difference, ...]

    def lines(self) -> Iterator[str]:
        size = f"{self.residual:.1e} (bound {self.bound:.1e})"
        yield f"{self.name}: residual {size}, rounding error {self.rounding_error:.1e}"
        for x in self.differences:
            count = f"{x.count:,} {'element is' if x.count == 1 else 'elements are'}"
            at = f"{self.name}[{', '.join(map(str, x.index))}]" if self.shape else self.name
            if x.kind == "unwritten":
                yield f"  {count} never written, such as {at}"
            elif x.kind == "not_finite":
                yield f"  {count} not finite: {at} is {x.got}, and the reference {x.reference:.9g}"
            else:
                yield f"  {count} beyond the bound"
                unrounded = f"unrounded {x.shadow:.12g}, and the reference {x.reference:.12g}"
                yield f"  worst: {at} is {x.got:.6g}, {unrounded}"
            if x.stored_by:
                yield f"  {x.stored_by}"
            yield f"  place: {x.place}"


@dataclass(frozen=True)
class Verdict:
    """For these inputs. Its figures are those of the worst output."""

    status: Status
    outputs: dict[str, Output]
    reasons: tuple[str, ...]
    """Why it cannot tell."""
    remarks: tuple[str, ...]
    launches: tuple[Launch, ...]
    blame: Blame = field(repr=False, compare=False)

    @property
    def residual(self) -> float:
        return max(x.residual for x in self.outputs.values())

    @property
    def bound(self) -> float:
        return max(x.bound for x in self.outputs.values())

    @property
    def rounding_error(self) -> float:
        return max(x.rounding_error for x in self.outputs.values())

    @cached_property
    def rounding(self) -> list[LineError]:
        """By source line. The kernel runs once more for each, when this is first read."""
        return self.blame.measure(self.blame.roundings)

    def summary(self) -> str:
        """All that is known without further runs."""
        lines = [_WORDS[self.status], *(f"because {reason}" for reason in self.reasons)]
        lines += (line for output in self.outputs.values() for line in output.lines())
        return "\n".join([*lines, *(f"note: {remark}" for remark in self.remarks)])

    def __str__(self) -> str:
        avoidable = [x for x in self.rounding if not x.is_final]
        shown = [*avoidable[:_MOST_LINES], *(x for x in self.rounding if x.is_final)]
        return "\n".join(
            [self.summary(), *["rounding error by line:"] * bool(shown), *(f"  {x}" for x in shown)]
        )

    def as_dict(self) -> dict[str, Any]:
        outputs = {name: asdict(x) for name, x in self.outputs.items()}
        figures = {"residual": self.residual, "bound": self.bound, "rounding_error": self.rounding_error}
        words = {"reasons": [*self.reasons], "remarks": [*self.remarks]}
        return {"status": self.status, "device": "simulated", **figures, **words, "outputs": outputs}
