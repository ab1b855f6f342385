"""How far an output lies from float64, and why. These measurements inform, and never decide a status."""

from dataclasses import replace

import numpy as np

from zeroulp.conformance.results import ERROR_BINS, ErrorBudget, ErrorProfile
from zeroulp.conformance.samples import SIDE, Sample
from zeroulp.simulator.formats import Array, exponents, find_format, type_name, widen
from zeroulp.simulator.oracles import Oracle

_CHUNK_ELEMENTS = 1 << 18


def error_profile(name: str, got: Array, exact: Array) -> ErrorProfile | None:
    if (fmt := find_format(got.dtype)) is None:
        return None
    stride = -(-got.size // SIDE**2)
    values, exact = widen(got.reshape(-1)[::stride]), exact.reshape(-1)[::stride]
    finite = np.isfinite(values) & np.isfinite(exact)
    exact, error = exact[finite], np.abs(values[finite] - exact[finite])
    log_ulps = np.frexp(error)[1] - 1 - (exponents(exact, fmt) - fmt.fraction_bits)
    counts = np.bincount(np.clip(log_ulps[error > 0], *ERROR_BINS) - ERROR_BINS[0]).tolist()
    return ErrorProfile(
        name,
        sampled=values.size,
        not_finite=int((~finite).sum()),
        equal=int((error == 0).sum()),
        relative_rms=relative_rms(error, exact),
        histogram={str(e): count for e, count in enumerate(counts, ERROR_BINS[0]) if count},
    )


def relative_rms(error: Array, reference: Array) -> float | None:
    with np.errstate(all="ignore"):
        ratio = float(np.linalg.norm(error) / np.linalg.norm(reference))
    return ratio if np.isfinite(ratio) else None


def error_budget(sample: Sample, exact: Array, got: Array, want: Array, oracle: Oracle) -> ErrorBudget | None:
    """For the models that add up in float32. `exact` is the sample in float64; the others are whole."""
    if not sample.operands or not (want.dtype == np.float32 or sample.problem.model.takes("out_dtype")):
        return None
    narrow = widen(want[sample.index])
    sample = sample if want.dtype == np.float32 else sample.with_float32_output(type_name(want))
    codes = [
        name for name, x in sample.problem.inputs.items() if name in {*sample.operands} and x.itemsize == 1
    ]
    guessed = [name for name in codes if name not in sample.originals]
    with np.errstate(all="ignore"):
        ideal = sample.unquantised(guessed) if guessed or sample.originals else None
    if want.dtype == np.float32:
        wide = narrow
    else:
        silent = replace(oracle, on_progress=lambda fraction: None)
        wide = widen(sample.problem.predict(silent, **sample.selection)["out"])
    finite = np.isfinite(exact) & np.isfinite(wide) & np.isfinite(narrow)

    def between(x: Array, y: Array) -> float | None:
        counted = finite & np.isfinite(y)
        return relative_rms(x[counted] - y[counted], exact[counted])

    accumulation, rounding = between(wide, exact), between(narrow, wide)
    if accumulation is None or rounding is None:  # nothing but zeros, infinities and NaN
        return None
    quantisation = None if ideal is None else between(exact, ideal)
    return ErrorBudget(
        int(finite.sum()), quantisation, bool(guessed), accumulation, rounding, _excess(got, want)
    )


def _excess(got: Array, want: Array) -> float | None:
    """Over the whole output, since a sample would miss a few wrong elements."""
    got, want, norms = got.reshape(-1), want.reshape(-1), []
    for start in range(0, got.size, _CHUNK_ELEMENTS):
        x, y = (widen(side[start : start + _CHUNK_ELEMENTS]) for side in (got, want))
        finite = np.isfinite(x) & np.isfinite(y)
        norms.append((np.linalg.norm(x[finite] - y[finite]), np.linalg.norm(y[finite])))
    return relative_rms(*np.transpose(norms))
