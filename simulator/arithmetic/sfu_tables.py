"""The tables of the special function unit, which are measurements of an H100."""

import io
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from zeroulp.simulator.formats import Array

FRACTION, ONE_BINADE = 0x7FFFFF, 1 << 23
"""In a float32's bits: the mask of its fraction, and what doubling it adds."""
LG2_FRACTION_BITS = 36
TABLES = Path(__file__).parent / "tables" / "sfu.npz"
"""Those of `ex2` and `rcp`."""
_LOADING = threading.Lock()


def table(name: str) -> Array:
    """What a function gives for each input of one period. Compiled code keeps the array's address.

    So each is loaded once, however many threads ask at a time, and is never freed.
    """
    with _LOADING:
        return _loaded(name)


@cache
def _loaded(name: str) -> Array:
    if name == "lg2":
        return _logarithms()
    with np.load(TABLES if name in ("ex2", "rcp") else TABLES.with_name("mufu.npz")) as stored:
        if name in stored:  # of a 16-bit function, by the input's bits
            return np.asarray(stored[name])
        results = np.concatenate([stored[f"{name}_first"].astype(np.int32).ravel(), stored[f"{name}_steps"]])
    return np.cumsum(results, out=results)


def _logarithms() -> Array:
    """log2 of each value in [1, 2), in fixed point: 64 parabolas, with a squarer that drops low terms.

    The coefficients and the squares are fitted to an H100's results, all of which they give.
    """
    with np.load(TABLES.with_name("lg2.npz")) as stored:
        constant, linear, quadratic = (
            stored[x].astype(np.int64) for x in ("constant", "linear", "quadratic")
        )
        squares = np.cumsum(stored["square_steps"], dtype=np.int64)
    offsets, results = np.arange(len(squares)), np.empty((len(constant), len(squares)), np.int64)
    for parabola, c0, c1, c2 in zip(results, constant, linear, quadratic, strict=True):
        parabola[:] = c0 + c1 * offsets - c2 * squares >> 2
    return results.ravel()


def pack_tables(tables: Mapping[str, Array]) -> bytes:
    """The file that `table` reads. Neighbouring results differ by a few units, which compresses well."""
    arrays: dict[str, Any] = {}
    file = io.BytesIO()
    for name, results in tables.items():
        steps = np.diff(results.view(np.int32))
        small = np.abs(steps).max() < 128
        arrays |= {
            f"{name}_first": results.view(np.uint32)[0],
            f"{name}_steps": steps.astype(np.int8 if small else np.int32),
        }
    np.savez_compressed(file, **arrays)
    return file.getvalue()
