"""What a comparison found. `results.json` is these records, and reports draw nothing else."""

import sys
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

FORMAT = 1
ERROR_BINS = (-8, 24)
"""The end bins of an `ErrorProfile`."""
SPECIAL_LABELS = {
    "zero_sign": "±0",
    "unexpected_infinity": "∞",
    "missing_infinity": "∞",
    "infinity_sign": "∞",
    "unexpected_nan": "NaN",
    "missing_nan": "NaN",
    "nan_bits": "NaN",
}
"""The kinds of mismatch that have no distance, each with its label in a histogram of ULPs."""

Status = Literal[
    "exact", "differs", "stale", "not run", "error", "right", "wrong", "undecided", "broken", "ran"
]
"""The last five are for `verify`, and for launches that were only simulated."""
Source = Literal["gpu", "recorded", "simulated", "capture"]

# What drawing relies on. msgspec holds a file to these limits as it reads it.
Count = Annotated[int, Meta(ge=0, le=sys.maxsize)]
Size = Annotated[int, Meta(ge=1, le=sys.maxsize)]
Rms = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Shape = Annotated[list[Size], Meta(min_length=2, max_length=2)]
_MAX_MAP_CELLS = 1024  # along each axis
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


@dataclass(frozen=True)
class Difference:
    tensor: str
    index: list[Count]
    got: int | float | str
    """A number, or "nan", "inf" or "-inf", which JSON has no numbers for."""
    want: int | float | str
    ulps: Count | None
    """Steps of the output's format between the two. None beside a NaN, and 0 between +0 and -0."""
    got_bits: str
    want_bits: str
    where: str = ""
    """Who computed it: the tile, warp, lane and register, or the sequence and head."""


@dataclass(frozen=True)
class MismatchMap:
    """The tensor as a matrix, cut into cells. `cells` has [row, column, count] where any differ."""

    shape: Shape
    cell: Shape
    cells: Annotated[list[Annotated[list[Count], Meta(min_length=3, max_length=3)]], Meta(min_length=1)]
    tile: Shape | None = None
    """The rows and columns of a tile of the kernel, where it has tiles."""

    def __post_init__(self) -> None:
        rows, columns = (-(-size // step) for size, step in zip(self.shape, self.cell, strict=True))
        if max(rows, columns) > _MAX_MAP_CELLS or any(i >= rows or j >= columns for i, j, _ in self.cells):
            raise ValueError("the cells do not fit the map")


@dataclass(frozen=True)
class Comparison:
    tensor: str
    dtype: str
    shape: list[Count]
    elements: Count
    mismatches: Count
    ulp_histogram: dict[str, Count]
    map: MismatchMap | None
    special: dict[str, Count] = field(default_factory=dict)
    """The mismatches that have no distance: NaN, infinity and the sign of zero, each counted by kind."""


@dataclass(frozen=True)
class ErrorProfile:
    """How far the checked output lies from float64. It informs, and never decides a status."""

    tensor: str
    sampled: Size
    not_finite: Count
    equal: Count
    relative_rms: Rms | None
    histogram: dict[str, Count]
    """Under key e, the count of errors from 2^e up to 2^(e+1) ULPs. The end bins take all beyond them."""


@dataclass(frozen=True)
class ErrorBudget:
    """The error of `out` by its source. Each part is an RMS, relative to the RMS of the output."""

    sampled: Count
    quantisation: Rms | None
    """Float64 on the codes against float64 on the original values. None where nothing is quantised."""
    estimated: bool
    """The originals were not given, so `quantisation` comes from the formats' step sizes."""
    accumulation: Rms
    """The model's float32 result against float64 on the same codes."""
    output_rounding: Rms
    """The model's output against its float32 result."""
    excess: Rms | None
    """The kernel's output against the model's, over all finite elements."""


@dataclass(frozen=True)
class Cause:
    kind: str
    text: str
    proved: bool
    legal: bool = False
    """A choice that correct kernels make differently, and so no bug."""


@dataclass(frozen=True)
class Unexplained:
    """The elements of `out` that lie beyond the bound on rounding, and the furthest of them."""

    count: Size
    is_complete: bool
    """Otherwise the count stopped early."""
    index: list[Count]
    got: float | str
    exact: Finite
    bound: Rms
    """On the distance from `exact`, before the rounding to the output's format."""


@dataclass(frozen=True)
class LineRounding:
    """What a line's roundings to one format do to one output."""

    output: str
    format: str
    error: Rms
    share: Finite
    """Of the variance of the output's whole rounding error."""
    is_final: bool
    """It is the rounding to the output's own format."""


@dataclass(frozen=True)
class Traffic:
    wavefronts: Count
    ideal_wavefronts: Count
    sectors: Count
    ideal_sectors: Count


@dataclass(frozen=True)
class SourceLine:
    number: Count
    text: str
    traffic: Traffic | None = None
    rounding: list[LineRounding] = field(default_factory=list)
    is_unmeasured: bool = False
    """It has a rounding that there was no time to measure."""
    is_named: bool = False
    """The verdict names it."""


@dataclass(frozen=True)
class Listing:
    """The lines of one file that a kernel has code on, and those between them."""

    kernel: str
    file: str
    launches: Count
    lines: list[SourceLine]


@dataclass(frozen=True)
class Owner:
    """What stored some elements. Only a launch's thread has the fields after `by`."""

    by: str
    block: list[Count] | None = None
    warp: Count | None = None
    lane: Count | None = None


@dataclass(frozen=True)
class OwnerWindow:
    """A part of a tensor, seen as a matrix, and who stored it."""

    matrix: Shape
    origin: tuple[Count, Count]
    owners: list[Owner]
    rows: Annotated[list[list[tuple[Size, Count, bool]]], Meta(min_length=1)]
    """Runs of elements: their length, their owner's index, and whether they are wrong."""
    worst: tuple[Count, Count] | None = None

    def __post_init__(self) -> None:
        if not all(self.rows) or any(run[1] >= len(self.owners) for row in self.rows for run in row):
            raise ValueError("the runs do not fit the owners")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    shape: list[Count]
    map: MismatchMap | None = None
    window: OwnerWindow | None = None


@dataclass(frozen=True)
class Inspection:
    """What was seen of simulated kernels as they ran."""

    summary: Annotated[list[str], Meta(min_length=1)]
    listings: list[Listing] = field(default_factory=list)
    tensors: list[StoredTensor] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    name: str
    model: str | None
    status: Status
    device: Source
    elements: Count = 0
    mismatches: Count = 0
    first: list[Difference] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    place: list[str] = field(default_factory=list)
    """The pattern of the mismatches, in words."""
    message: str = ""
    """Why no bits were compared: for stale, not run and error, and where a simulated kernel was stopped."""
    about: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    oracle: str | None = None
    origin: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    tensors: list[Comparison] = field(default_factory=list)
    float64_error: ErrorProfile | None = None
    error_budget: ErrorBudget | None = None
    command: str = ""
    """The shell command that repeats a failure."""
    capture: str = ""
    """Where a failure is saved, relative to the report's folder."""
    inspection: Inspection | None = None
    within_rounding: bool | None = None
    """Whether another order of the arithmetic could give the outputs that differ. None if no bound tells."""
    unexplained: Unexplained | None = None

    @property
    def has_passed(self) -> bool:
        return self.status in ("exact", "right", "ran")

    def __post_init__(self) -> None:
        if self.status == "exact" and self.mismatches:
            raise ValueError("an exact result cannot have mismatches")


@dataclass(frozen=True)
class CacheError:
    kv_format: str
    lengths: list[Count]
    quantisation: list[Rms]
    arithmetic: list[Rms]

    def __post_init__(self) -> None:
        if not len(self.lengths) == len(self.quantisation) == len(self.arithmetic) > 0:
            raise ValueError("each length needs both of its errors")


@dataclass(frozen=True)
class Curve:
    """The relative RMS error at each K, for one value of a parameter."""

    value: Count | None
    k: list[Size]
    error: list[Rms]

    def __post_init__(self) -> None:
        if not (len(self.k) == len(self.error) > 0 and all(self.error)):
            raise ValueError("each K needs an error above zero")


@dataclass(frozen=True)
class Studies:
    attention_error: list[CacheError] = field(default_factory=list)
    promotion_error: list[Curve] = field(default_factory=list)
    split_error: list[Curve] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Document:
    format: int = FORMAT
    notes: list[str] = field(default_factory=list)
    results: Annotated[list[Result], Meta(min_length=1)]
    studies: Studies = field(default_factory=Studies)


@dataclass(frozen=True)
class FaultResult:
    """What each check made of a kernel with a planted fault, or of a control: the same kernel unedited."""

    name: str
    kernel: str
    about: str
    kind: str | None
    status: str
    """`caught` or `survived`, for a control `differs` or `exact`, or else why it did not run."""
    device: Source
    origin: dict[str, str] = field(default_factory=dict)
    message: str = ""
    case: str | None = None
    named: Literal["proved", "hint"] | None = None
    provoked: bool = False
    """Whether it changes a bit on everyday input."""
    mismatches: int = 0
    place: list[str] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    checks: dict[str, bool] = field(default_factory=dict)
    """Whether each of other projects' checks that applies rejects the output."""


@dataclass(frozen=True)
class Check:
    """Another project's test with a tolerance."""

    name: str
    project: str
    rule: str


@dataclass(frozen=True, kw_only=True)
class FaultMatrix:
    """`faults.json`."""

    format: int = FORMAT
    notes: list[str] = field(default_factory=list)
    checks: list[Check]
    faults: list[FaultResult]
    controls: list[FaultResult]


def as_dict(record: object) -> dict[str, Any]:
    """A record with the fields that its JSON has, as users get it."""
    return dict(msgspec.to_builtins(record, enc_hook=_plain_scalar))


def _plain_scalar(value: Any) -> Any:
    return value.item()  # of NumPy
