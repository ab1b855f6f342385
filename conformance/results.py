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


def to_document(results: Iterable[Result], notes: Iterable[str] = ()) -> dict[str, Any]:
    return {"format": FORMAT, "notes": list(notes), "results": [asdict(result) for result in results]}
