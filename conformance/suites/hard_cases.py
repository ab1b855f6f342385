"""Our suites' hard inputs, in the formats and shapes that a user's kernel supports.

Users' recordings hold these names and digests of these inputs, so a change here makes them all stale.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from zeroulp.conformance.dumps.known_layouts import remember_nk
from zeroulp.conformance.observe.cases import Tensors
from zeroulp.conformance.observe.digests import tensors_digest
from zeroulp.conformance.suites import all_cases, gemm_fp8, gemm_int8, split_k
from zeroulp.conformance.suites.shipped_captures import DATA, Stored
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import Array, find_format, round_to, spelt_name, type_name
from zeroulp.simulator.models.matrices import SCALE_BLOCK, ceil_div
from zeroulp.simulator.models.registry import get_model

Arguments = dict[str, Any]
"""A model's tensors, and those of its parameters that say what the tensors mean."""
Shape = tuple[int, ...]

_SHAPES = {
    "one_element": (1, 1, 1),
    "one_row": (1, 300, 256),
    "one_column": (150, 1, 256),
    "ragged": (129, 139, 331),
    "short_k": (9, 136, 31),
    "deep_k": (8, 40, 4112),
}
_FP8_VALUES: dict[str, Callable[[], Tensors]] = {
    "outliers": gemm_fp8.outliers,
    "cancellation": gemm_fp8.cancellation,
    "ties": gemm_fp8.ties,
    "subnormals": gemm_fp8.subnormals,
    "specials": gemm_fp8.specials,
    "gpt2": Stored(DATA / "gpt2_layer.safetensors").inputs,
}
_PRODUCTS: dict[str, tuple[tuple[str, ...], tuple[str | None, ...]]] = {
    # The operands' formats, and the kinds of scaling with the default first.
    "gemm": (("e4m3", "e5m2", "f16", "bf16"), (None, "tensor", "row", "block")),
    "torch.scaled_mm": (("e4m3",), ("tensor", "row", "block")),
    "torch.matmul": (("f16", "bf16"), (None,)),
    "triton.dot": (("e4m3", "e5m2", "f16", "bf16"), (None,)),
    "lmdeploy.gemm_fp8": (("e4m3",), ("block",)),
    "lmdeploy.gemm": (("f16", "bf16"), (None,)),
    "sglang.gemm_int8": (("int8",), ("row",)),
}


@in_default_mode
def hard_cases(
    model: str,
    *,
    formats: str | Collection[str] | None = None,
    scaling: str | None = None,
    multiple_of: Mapping[str, int] | None = None,
    where: Callable[[Arguments], object] = lambda case: True,
) -> dict[str, Arguments]:
    """By name. Products are grown to fit `multiple_of`, since a filter would leave a tiled kernel nothing."""
    model, scaling = get_model(model).name, scaling and spelt_name(scaling)
    if model in _PRODUCTS:
        found = _products(model, scaling, _multiples(multiple_of or {}))
    elif scaling or multiple_of:
        raise InputError(f"scaling and multiple_of are for {', '.join(_PRODUCTS)}; use where for {model}")
    else:
        found = _from_suites(model)
    listed = list(found)
    if not listed:
        raise InputError(f"there are no hard cases for {model}; borrow those of a model such as gemm")
    known = list(dict.fromkeys(fmt for _, fmt, _ in listed))
    wanted = known if formats is None else [formats] if isinstance(formats, str) else list(formats)
    wanted = [
        found_format.name if (found_format := find_format(name)) else spelt_name(name) for name in wanted
    ]
    if not wanted or not all(fmt in known for fmt in wanted):
        raise InputError(f"formats is {formats!r:.60}, but these cases come in {', '.join(known)}")
    distinct: dict[tuple[str, str], tuple[str, Arguments]] = {}
    for name, fmt, build in listed:
        if fmt in wanted and where(case := build()):
            tensors = {key: x for key, x in case.items() if isinstance(x, np.ndarray)}
            if "b" in tensors:
                remember_nk(tensors["b"])
            distinct.setdefault((fmt, tensors_digest(tensors)), (name, case))
    if not distinct:
        raise InputError(f"where accepts none of the cases for {model}, so nothing would be tested")
    return dict(distinct.values())


_Listing = Iterator[tuple[str, str, Callable[[], Arguments]]]
"""Each case's name, its format, and how to build it."""


def _from_suites(model: str) -> _Listing:
    for case in all_cases():
        if case.problem and case.model == model:
            inputs = dict(case.problem(case.inputs()).inputs)
            meaning = {name: case.params[name] for name in case.params.keys() & {"kv_format"}}
            fmt = meaning.get("kv_format") or type_name(next(iter(inputs.values())))
            yield case.name.partition("/")[2], fmt, partial(dict, inputs | meaning)


def _multiples(multiple_of: Mapping[str, int]) -> Shape:
    if not isinstance(multiple_of, Mapping) or not all(
        axis in ("m", "n", "k") and type(step) is int and 0 < step <= 1024
        for axis, step in multiple_of.items()
    ):
        raise InputError(f"multiple_of is {multiple_of!r:.60}; give m, n or k a whole number from 1 to 1024")
    return tuple(multiple_of.get(axis, 1) for axis in "mnk")


def _products(model: str, scaling: str | None, multiples: Shape) -> _Listing:
    formats, scalings = _PRODUCTS[model]
    scaling = scaling or scalings[0]
    if scaling not in scalings:
        choices = " or ".join(map(repr, scalings))
        raise InputError(f"scaling is {scaling!r:.60}, but for {model} it must be {choices}")
    meaning = {"scaling": scaling} if scaling and "scaling" in get_model(model).parameters else {}

    def build(fmt: str, inputs: Callable[[], Tensors]) -> Arguments:
        x = _grown(inputs(), multiples, by_block=fmt.startswith("e"))
        return (_as_fp8(x, fmt, scaling) if fmt.startswith("e") else x) | meaning

    for fmt in formats:
        if scaling and fmt in ("f16", "bf16"):
            continue
        ordinary, values = _generators(fmt)
        shapes = {name: partial(ordinary, *_rounded_up(shape, multiples)) for name, shape in _SHAPES.items()}
        for name, inputs in (shapes | values).items():
            yield f"{name}_{fmt}", fmt, partial(build, fmt, inputs)


def _generators(fmt: str) -> tuple[Callable[..., Tensors], dict[str, Any]]:
    """The one for ordinary values of any shape, and those for hard values."""
    if fmt == "int8":
        return gemm_int8.ordinary, {"large_sums": gemm_int8.large_sums, "specials": gemm_int8.special_scales}
    if fmt in ("f16", "bf16"):
        hard = {"cancellation": partial(split_k.cancelling, fmt), "extremes": partial(split_k.extremes, fmt)}
        return partial(split_k.ordinary, fmt), hard
    return gemm_fp8.ordinary, _FP8_VALUES


def _rounded_up(shape: Shape, multiples: Shape) -> Shape:
    return tuple(size + -size % step for size, step in zip(shape, multiples, strict=True))


def _grown(x: Tensors, multiples: Shape, by_block: bool) -> Arguments:
    """Rows and columns repeat. K is filled with zeros, which keeps every tie and cancellation."""
    (m, k), n = x["a"].shape, len(x["b"])
    m, n, wide = _rounded_up((m, n, k), multiples)
    blocks = ceil_div(wide, SCALE_BLOCK) if by_block else 1
    shapes = {"a": (m, k), "b": (n, k), "scale_a": (m, blocks)}
    shapes["scale_b"] = ceil_div(n, SCALE_BLOCK) if by_block else n, blocks
    grown = {name: _repeated(array, shapes[name]) for name, array in x.items()}
    return grown | {name: np.pad(grown[name], ((0, 0), (0, wide - k))) for name in "ab"}


def _repeated(x: Array, shape: Shape) -> Array:
    return np.asarray(x[np.ix_(*(np.arange(size) % had for size, had in zip(shape, x.shape, strict=True)))])


def _as_fp8(x: Tensors, fmt: str, scaling: str | None) -> Arguments:
    """From e4m3 with block scales."""
    operands = {name: x[name] if fmt == "e4m3" else round_to(x[name], fmt) for name in "ab"}
    u, v = x["scale_a"], x["scale_b"]
    if scaling == "tensor":
        u, v = u[0, :1], v[0, :1]
    elif scaling == "row":  # neighbouring columns get different scales
        u, v = u[:, :1].copy(), np.resize(v, (len(x["b"]), 1))
    return operands | ({"scale_a": u, "scale_b": v} if scaling else {})
