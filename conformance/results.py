"""What a comparison found. `results.json` is these records, and reports draw nothing else."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FORMAT = 1

Status = Literal["exact", "differs", "stale", "not run", "error"]
Source = Literal["gpu", "recorded", "capture"]


@dataclass(frozen=True)
class Difference:
    tensor: str
    index: list[int]
    got: float | str
    """A number, or "nan", "inf" or "-inf", which JSON has no numbers for."""
    want: float | str
    ulps: int | None
    """Steps of the output's format between the two. None beside a NaN, and 0 between +0 and -0."""
    got_bits: str
    want_bits: str
    where: str = ""
    """Who computed it: the tile, warp, lane and register, or the sequence and head."""


@dataclass(frozen=True)
class MismatchMap:
    """The tensor as a matrix, cut into cells. `cells` has [row, column, count] where any differ."""

    shape: list[int]
    cell: list[int]
    cells: list[list[int]]
    tile: list[int] | None = None
    """The rows and columns of a tile of the kernel, where it has tiles."""


@dataclass(frozen=True)
class Comparison:
    tensor: str
    dtype: str
    shape: list[int]
    elements: int
    mismatches: int
    ulp_histogram: dict[str, int]
    map: MismatchMap | None
    special: dict[str, int] = field(default_factory=dict)
    """The mismatches that have no distance: NaN, infinity and the sign of zero, each counted by kind."""


@dataclass(frozen=True)
class ErrorProfile:
    """How far the checked output lies from float64. It informs, and never decides a status."""

    tensor: str
    sampled: int
    not_finite: int
    equal: int
    relative_rms: float | None
    histogram: dict[str, int]
    """Under key e, the count of errors from 2^e up to 2^(e+1) ULPs. The end bins take all beyond them."""


@dataclass(frozen=True)
class ErrorBudget:
    """The error of `out` by its source. Each part is an RMS, relative to the RMS of the output."""

    sampled: int
    quantisation: float | None
    """Float64 on the codes against float64 on the original values. None where nothing is quantised."""
    estimated: bool
    """The originals were not given, so `quantisation` comes from the formats' step sizes."""
    accumulation: float
    """The model's float32 result against float64 on the same codes."""
    output_rounding: float
    """The model's output against its float32 result."""
    excess: float | None
    """The kernel's output against the model's, over all finite elements."""


@dataclass(frozen=True)
class Cause:
    kind: str
    text: str
    proved: bool
    legal: bool = False
    """A choice that correct kernels make differently, and so no bug."""


@dataclass(frozen=True)
class Result:
    name: str
    model: str | None
    status: Status
    device: Source
    elements: int = 0
    mismatches: int = 0
    first: list[Difference] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    place: list[str] = field(default_factory=list)
    """The pattern of the mismatches, in words."""
    message: str = ""
    """Why there is no verdict: for the statuses stale, not run and error."""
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


@dataclass(frozen=True)
class CacheError:
    kv_format: str
    lengths: list[int]
    quantisation: list[float]
    arithmetic: list[float]


@dataclass(frozen=True)
class Curve:
    """The relative RMS error at each K, for one value of a parameter."""

    value: int | None
    k: list[int]
    error: list[float]


@dataclass(frozen=True)
class Studies:
    attention_error: list[CacheError] = field(default_factory=list)
    promotion_error: list[Curve] = field(default_factory=list)
    split_error: list[Curve] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Document:
    format: int = FORMAT
    notes: list[str] = field(default_factory=list)
    results: list[Result]
    studies: Studies = field(default_factory=Studies)


def to_document(
    results: Iterable[Result], notes: Iterable[str] = (), studies: Studies | None = None
) -> dict[str, Any]:
    return asdict(Document(notes=list(notes), results=list(results), studies=studies or Studies()))
