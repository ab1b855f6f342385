"""A sample's output in float64, had its operands not been quantised."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.samples import Sample, is_attention
from zeroulp.simulator.formats import Array, exponents, find_format, round_to, type_name, widen
from zeroulp.simulator.models.storage.codes import as_format


def unquantised(sample: Sample) -> tuple[Array | None, bool]:
    """The output, and whether it is an estimate. None where no operand has 8 bits or fewer, or an original.

    An operand that lacks its original gets a stand-in: each code, moved at random by up to half its step.
    """
    inputs, attention = sample.problem.inputs, is_attention(sample.problem)
    operands = [name for name in ("kv" if attention else "ab") if name in inputs]
    guessed = [name for name in operands if inputs[name].itemsize == 1 and name not in sample.originals]
    if not guessed and not sample.originals:
        return None, False
    return (_attention if attention else _product)(sample, guessed), bool(guessed)


def _within_half_a_step(codes: Array, seed: str) -> Array:
    values, fmt = widen(codes), find_format(codes.dtype)
    step = 1.0 if fmt is None else np.ldexp(1.0, exponents(values, fmt) - fmt.fraction_bits)
    return np.asarray(values + step * (Draws(seed).integers(codes.shape, 0, 255) - 127.5) / 256)


def _attention(sample: Sample, guessed: list[str]) -> Array:
    problem = sample.problem
    x = problem.inputs
    kv_format = problem.params.get("kv_format") or type_name(x["k"])
    cache = {**{name: as_format(name, x[name], kv_format) for name in "kv"}, **sample.originals}
    for name in guessed:
        scale, zero = (widen(x[f"{name}_{part}"])[..., None] for part in ("scale", "zero"))
        cache[name] = _within_half_a_step(cache[name], name) * scale + zero
    plain = {name: round_to(values, type_name(x["q"])) for name, values in cache.items()}
    inputs, params = {"q": x["q"], "lengths": x["lengths"], **plain}, {**problem.params, "kv_format": None}
    return replace(sample, problem=replace(problem, inputs=inputs, params=params)).float64()


def _product(sample: Sample, guessed: list[str]) -> Array:
    x, rows, cols = sample.problem.inputs, sample.selection["rows"], sample.selection["cols"]
    changed = dict(sample.originals)
    for name in sample.originals:
        if f"scale_{name}" in x:
            changed[f"scale_{name}"] = np.ones_like(x[f"scale_{name}"])
    for name in guessed:
        read = ..., rows if name == "a" else cols, slice(None)
        changed[name] = np.zeros(x[name].shape, np.float32)  # rows that are never written take no memory
        changed[name][read] = _within_half_a_step(x[name][read], name)
    if x["a"].dtype == np.int8:
        return _real_int8_product({**x, **changed}, rows, cols)
    return sample.float64(**changed)


def _real_int8_product(x: Mapping[str, Array], rows: Array, cols: Array) -> Array:
    """The int8 model takes nothing but int8, even in float64."""

    def scaled(name: str, index: Array) -> Array:
        scale = x[f"scale_{name}"]
        scale = scale if scale.ndim > 1 else scale[:, None]
        return np.asarray(widen(x[name][..., index, :]) * widen(scale[..., index, :]))

    bias = widen(x["bias"][..., None, cols]) if "bias" in x else 0
    return np.asarray(scaled("a", rows) @ scaled("b", cols).swapaxes(-1, -2) + bias)
