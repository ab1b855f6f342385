"""Comparison, bit by bit."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from zeroulp.conformance.results import SPECIAL_LABELS, Comparison, Difference, MismatchMap, Result
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits, find_format, type_name, widen
from zeroulp.simulator.matrices import shape_text

FIRST_COUNT = 10
_CHUNK_ELEMENTS = 1 << 18
_MAP_CELLS = 128  # along each axis, at most
_ULP_LABELS = ["1", "2", *(f"{2**e + 1}–{2 ** (e + 1)}" for e in range(1, 8)), ">256"]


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
    return replace(
        result,
        status="differs" if mismatches or result.causes else "exact",
        elements=elements,
        mismatches=mismatches,
        first=first[:FIRST_COUNT],
        tensors=tensors,
    )


def matrix_shape(x: Array) -> list[int]:
    """As pictures lay a tensor out: in rows along its last axis, or of 256 if it has no other."""
    width = max(x.shape[-1] if x.ndim > 1 else min(x.size, 256), 1)
    return [-(-x.size // width), width]


class MapGrid:
    """Counts some elements of a tensor in the cells of its map."""

    def __init__(self, x: Array) -> None:
        self._shape, self.counts = matrix_shape(x), np.zeros(_MAP_CELLS**2, np.int64)
        # Powers of two, so that cells do not straddle the edges of most tiles.
        self._cell = [1 << (max(size - 1, 0) // _MAP_CELLS).bit_length() for size in self._shape]

    def add(self, flat_indices: Array) -> None:
        rows, columns = np.divmod(flat_indices, self._shape[1])
        cells = rows // self._cell[0] * _MAP_CELLS + columns // self._cell[1]
        self.counts += np.bincount(cells, minlength=len(self.counts))

    def map(self) -> MismatchMap | None:
        cells = [[*divmod(i, _MAP_CELLS), int(self.counts[i])] for i in np.flatnonzero(self.counts).tolist()]
        return MismatchMap(self._shape, self._cell, cells) if cells else None


def _compare_tensor(name: str, got: Array, want: Array) -> tuple[Comparison, list[Difference]]:
    grid, classes = MapGrid(got), Counter[str]()
    flat_got, flat_want = got.reshape(-1), want.reshape(-1)
    first: list[Difference] = []
    for start in range(0, got.size, _CHUNK_ELEMENTS):
        part = slice(start, start + _CHUNK_ELEMENTS)
        at = start + np.flatnonzero(bits(flat_got[part]) != bits(flat_want[part]))
        if not at.size:
            continue
        ulps = ulp_distance(flat_got[at], flat_want[at])
        classes.update(_classify(flat_got[at], flat_want[at], ulps))
        grid.add(at)
        for i, distance in zip(at[: FIRST_COUNT - len(first)], ulps.tolist(), strict=False):
            index = [int(x) for x in np.unravel_index(i, got.shape)]
            (got_value, got_bits), (want_value, want_bits) = _spell(flat_got, i), _spell(flat_want, i)
            steps = None if distance < 0 else distance
            first.append(Difference(name, index, got_value, want_value, steps, got_bits, want_bits))
    comparison = Comparison(name, type_name(got), list(got.shape), got.size, int(grid.counts.sum()), {}, None)
    if not (where := grid.map()):
        return comparison, first
    histogram = {label: classes[label] for label in _ULP_LABELS}
    for kind, label in SPECIAL_LABELS.items():
        histogram[label] = histogram.get(label, 0) + classes[kind]
    special = {kind: classes[kind] for kind in SPECIAL_LABELS}
    return replace(comparison, ulp_histogram=histogram, map=where, special=special), first


def _classify(got: Array, want: Array, ulps: Array) -> dict[str, int]:
    """Counts of differing elements, each under one kind of special value or one range of ULPs."""
    x, y = (widen(side) if find_format(side.dtype) else side for side in (got, want))
    kinds = {  # the first that applies
        "nan_bits": np.isnan(x) & np.isnan(y),
        "unexpected_nan": np.isnan(x),
        "missing_nan": np.isnan(y),
        "infinity_sign": np.isinf(x) & np.isinf(y),
        "unexpected_infinity": np.isinf(x),
        "missing_infinity": np.isinf(y),
        "zero_sign": (x == 0) & (y == 0),
    }
    by_distance = len(kinds) + np.searchsorted(2 ** np.arange(len(_ULP_LABELS) - 1), ulps)
    counts = np.bincount(np.select(list(kinds.values()), list(range(len(kinds))), by_distance))
    return dict(zip([*kinds, *_ULP_LABELS], counts.tolist(), strict=False))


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
