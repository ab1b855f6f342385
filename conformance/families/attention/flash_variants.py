"""The other ways in which a correct kernel can attend over blocks of keys."""

from collections.abc import Iterable, Iterator
from typing import Any

from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.replay import Hypothesis, choosing
from zeroulp.conformance.diagnosis.words import spelled
from zeroulp.conformance.identify.space import Params
from zeroulp.conformance.identify.variants import variants
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.matrices import ceil_div
from zeroulp.simulator.models.attention import torch_cudnn_attention, torch_flash_attention
from zeroulp.simulator.models.attention.flash_steps import MAX_SPLITS
from zeroulp.simulator.models.model import Problem

_LIBRARIES = {"cuDNN's": torch_cudnn_attention.MODEL, "FlashAttention's": torch_flash_attention.MODEL}
_WHAT_IS_COMPUTED = ("causal", "is_causal", "scale")


def choices_of(problem: Problem) -> dict[str, Any]:
    """The fields of its steps that decide bits."""
    return {name: value for name, value in vars(problem.plan.steps).items() if name != "form"}


def _variant(problem: Problem, other: Problem, text: str) -> Iterator[Hypothesis]:
    try:
        choices = choices_of(other)
    except InputError:
        return
    if choices != choices_of(problem):
        yield Hypothesis(LEGAL, text, choosing(**choices))


def _with_params(problem: Problem, words: str, params: Params) -> Iterator[Hypothesis]:
    return _variant(problem, problem.with_params(**params), f"{words} ({spelled(params)})")


def other_splits(problem: Problem, counts: Iterable[int]) -> Iterator[Hypothesis]:
    for count in counts:
        yield from _with_params(problem, "the keys are split in another way", {"splits": count})


def legal_variants(problem: Problem) -> Iterator[Hypothesis]:
    model, keys = problem.model, problem.inputs["k"].shape[2]
    now = {name: problem.params.get(name, rule.default) for name, rule in model.parameters.items()}
    what = {name: now[name] for name in _WHAT_IS_COMPUTED}
    yield from other_splits(problem, range(1, min(MAX_SPLITS, ceil_div(keys, 64)) + 1))
    for whose, library in _LIBRARIES.items():
        if library is not model:
            text = f"the kernel is {whose} (model {library.name})"
            yield from _variant(problem, Problem(library, problem.inputs, what), text)
    listed = variants(problem, {**what, "arch": now["arch"]})
    changes = [{name: x for name, x in params.items() if x != now[name]} for params in listed]
    for change in sorted(changes, key=len):
        if change.keys() - {"splits"}:
            yield from _with_params(problem, "the softmax is worked out in another way", change)
