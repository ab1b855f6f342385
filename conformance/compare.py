"""Comparison, bit by bit, and the measurements that a report draws."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from zeroulp.conformance.results import Comparison, Difference, ErrorProfile, MismatchMap, Result
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits, exponents, find_format, type_name, widen
from zeroulp.simulator.models import Problem
from zeroulp.simulator.models.matrices import shape_text

FIRST_COUNT = 10
_CHUNK_ELEMENTS = 1 << 18
_MAP_CELLS = 128  # along each axis, at most
_SAMPLE_SIDE = 256
_ERROR_BINS = (-8, 24)
_ULP_LABELS = ["±0", "1", "2", *(f"{2**e + 1}–{2 ** (e + 1)}" for e in range(1, 8)), ">256", "NaN"]


def compare(result: Result, got: Mapping[str, Array], want: Mapping[str, Array]) -> Result:
    """`result` with its verdict, for the tensors of `want`. A cause that it already holds makes it differ."""
    tensors, first = [], []
    for name in want:
        if got[name].shape != want[name].shape or got[name].dtype != want[name].dtype:
            raise InputError(
                f"{name} is {type_name(got[name])} {shape_text(got[name])}, "
                f"but these inputs give {type_name(want[name])} {shape_text(want[name])}"
            )
        comparison, differences = _compare_tensor(name, got[name], want[name])
        tensors.append(comparison)
        first += differences
    elements, mismatches = sum(t.elements for t in tensors), sum(t.mismatches for t in tensors)
    if not elements:
        raise InputError("the output has no elements, so there is nothing to compare")
    status = "differs" if mismatches or result.causes else "exact"
    return replace(
        result,
        status=status,  # type: ignore[arg-type]
        elements=elements,
        mismatches=mismatches,
        first=first[:FIRST_COUNT],
        tensors=tensors,
    )


def _compare_tensor(name: str, got: Array, want: Array) -> tuple[Comparison, list[Difference]]:
    width = max(got.shape[-1] if got.ndim > 1 else min(got.size, 256), 1)
    shape = [-(-got.size // width), width]
    cell = [max(-(-size // _MAP_CELLS), 1) for size in shape]
    grid, classes = np.zeros(_MAP_CELLS**2, np.int64), np.zeros(len(_ULP_LABELS), np.int64)
    flat_got, flat_want = got.reshape(-1), want.reshape(-1)
    first: list[Difference] = []
    for start in range(0, got.size, _CHUNK_ELEMENTS):
        part = slice(start, start + _CHUNK_ELEMENTS)
        at = start + np.flatnonzero(bits(flat_got[part]) != bits(flat_want[part]))
        if not at.size:
            continue
        ulps = ulp_distance(flat_got[at], flat_want[at])
        label = np.where(ulps < 0, len(_ULP_LABELS) - 1, np.searchsorted([0, *2 ** np.arange(9)], ulps))
        classes += np.bincount(label, minlength=len(classes))
        grid += np.bincount(at // width // cell[0] * _MAP_CELLS + at % width // cell[1], minlength=len(grid))
        for i, distance in zip(at[: FIRST_COUNT - len(first)], ulps.tolist(), strict=False):
            index = [int(x) for x in np.unravel_index(i, got.shape)]
            (got_value, got_bits), (want_value, want_bits) = _spell(flat_got, i), _spell(flat_want, i)
            steps = None if distance < 0 else distance
            first.append(Difference(name, index, got_value, want_value, steps, got_bits, want_bits))
    cells = [[*divmod(i, _MAP_CELLS), int(grid[i])] for i in np.flatnonzero(grid).tolist()]
    histogram = dict(zip(_ULP_LABELS, classes.tolist(), strict=True)) if cells else {}
    where = MismatchMap(shape, cell, cells) if cells else None
    return Comparison(
        name, type_name(got), list(got.shape), got.size, int(grid.sum()), histogram, where
    ), first


def ulp_distance(x: Array, y: Array) -> Array:
    """How many steps of their format lie between two arrays' values; -1 where either is NaN."""
    fmt = find_format(x.dtype)
    if fmt is None:
        return np.asarray(np.abs(x.astype(np.int64) - y.astype(np.int64)))

    def rank(values: Array) -> Array:
        codes = bits(values).astype(np.int64)
        return np.where(codes & fmt.sign_bit, fmt.sign_bit - codes, codes)

    return np.where(np.isnan(widen(x)) | np.isnan(widen(y)), -1, np.abs(rank(x) - rank(y)))


def _spell(flat: Array, i: int) -> tuple[float | str, str]:
    element = flat[i : i + 1]
    value = element.item() if element.dtype.kind in "iu" else widen(element).item()
    return value if np.isfinite(value) else str(value), f"0x{bits(element).item():0{2 * flat.itemsize}x}"


def problem_error(problem: Problem, got: Array) -> ErrorProfile | None:
    """The error of a model's first output, on evenly spaced rows and columns where it is large."""
    if problem.model.float64 is None:
        return None
    if not problem.model.takes("rows"):
        return error_profile("out", got, problem.model.float64(**problem.inputs, **problem.params))
    rows, cols = (np.linspace(0, size - 1, min(size, _SAMPLE_SIDE)).astype(int) for size in got.shape[-2:])
    exact = problem.model.float64(**problem.inputs, **problem.params, rows=rows, cols=cols)
    return error_profile("out", got[..., rows[:, None], cols], exact)


def error_profile(name: str, got: Array, exact: Array) -> ErrorProfile | None:
    if (fmt := find_format(got.dtype)) is None:
        return None
    stride = -(-got.size // _SAMPLE_SIDE**2)
    values, exact = widen(got.reshape(-1)[::stride]), exact.reshape(-1)[::stride]
    finite = np.isfinite(values) & np.isfinite(exact)
    exact, error = exact[finite], np.abs(values[finite] - exact[finite])
    with np.errstate(all="ignore"):
        relative = float(np.linalg.norm(error) / np.linalg.norm(exact))
    log_ulps = np.frexp(error)[1] - 1 - (exponents(exact, fmt) - fmt.fraction_bits)
    counts = Counter(np.clip(log_ulps[error > 0], *_ERROR_BINS).tolist())
    return ErrorProfile(
        name,
        sampled=values.size,
        not_finite=int((~finite).sum()),
        equal=int((error == 0).sum()),
        relative_rms=relative if np.isfinite(relative) else None,
        histogram={str(e): counts[e] for e in sorted(counts)},
    )
