"""Our suites' hard inputs, in the formats and shapes that a user's kernel supports.

Users' recordings hold these names and digests of these inputs, so a change here makes them all stale.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from zeroulp.conformance.dumps.assumptions import remember_nk
from zeroulp.conformance.families.family import HardCase
from zeroulp.conformance.families.registry import family_of
from zeroulp.conformance.observe.digests import tensors_digest
from zeroulp.conformance.suites import all_cases
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import find_format, spelt_name, type_name
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.models.storage import FP6

Arguments = dict[str, Any]
"""A model's tensors, and those of its parameters that say what the tensors mean."""


@in_default_mode
def hard_cases(
    model: str,
    *,
    formats: str | Collection[str] | None = None,
    scaling: str | None = None,
    multiple_of: Mapping[str, int] | None = None,
    where: Callable[[Arguments], object] = lambda case: True,
) -> dict[str, Arguments]:
    """By name."""
    found, scaling = get_model(model), scaling and spelt_name(scaling)
    model, of_family = found.name, family_of(found).hard_cases
    if not (listed := list(of_family(found, scaling, multiple_of or {})) if of_family else []):
        if scaling or multiple_of:
            raise InputError(f"{model} takes no scaling or multiple_of; choose its cases with where")
        listed = list(_from_suites(model))
    if not listed:
        raise InputError(f"there are no hard cases for {model}; borrow those of a model such as gemm")
    known = list(dict.fromkeys(fmt for _, fmt, _ in listed))
    usual = [fmt for fmt in known if fmt not in FP6]  # a kernel of FP8 and FP4 need not take FP6
    wanted = usual if formats is None else [formats] if isinstance(formats, str) else list(formats)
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


def _from_suites(model: str) -> Iterator[HardCase]:
    for case in all_cases():
        if case.problem and case.model == model:
            inputs = dict(case.problem(case.inputs()).inputs)
            meaning = {name: case.params[name] for name in case.params.keys() & {"kv_format"}}
            fmt = meaning.get("kv_format") or type_name(next(iter(inputs.values())))
            yield HardCase(case.name.partition("/")[2], fmt, partial(dict, inputs | meaning))
