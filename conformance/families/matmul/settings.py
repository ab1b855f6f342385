"""Hypotheses that are only other choices in the steps: how K is cut, and how scales are applied."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, get_args

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL, Kind
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay
from zeroulp.conformance.diagnosis.words import spelled
from zeroulp.conformance.families.matmul.operand_faults import along_k
from zeroulp.conformance.families.matmul.subject import Multiplying
from zeroulp.conformance.families.matmul.switches import SWITCH_WORDS, open_switches
from zeroulp.simulator.architectures import Instruction
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import F32
from zeroulp.simulator.matrices import SCALE_BLOCK, ceil_div
from zeroulp.simulator.models.matmul import gemm, torch_matmul
from zeroulp.simulator.models.matmul.cuts import Cut
from zeroulp.simulator.models.matmul.steps import Gemm
from zeroulp.simulator.models.model import Problem

_INTERVALS = (None, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_SPLIT_COUNTS = (*range(1, 17), 24, 32)


def setting(subject: Multiplying, kind: Kind, words: str, /, **choices: Any) -> Iterator[Hypothesis]:
    """The hypothesis that the steps make these choices, if they can, with the parameters that say so."""
    steps, params = subject.steps_with(**choices), spelled(choices)
    if steps is None:
        steps = replace(subject.steps, **choices)
        try:
            steps.check(subject.tensors)
        except InputError:
            return
        params = _other_spelling(subject, steps, choices)
    changed = {name: value for name, value in vars(steps).items() if value != getattr(subject.steps, name)}
    if changed:
        yield Hypothesis(kind, f"{words} ({params})" if params else words, partial(Replay.set, **changed))


def _other_spelling(subject: Multiplying, steps: Gemm, choices: Mapping[str, Any]) -> str:
    """A parameter of the problem's own model that gives these steps, or else the general model's."""
    for name, candidates in subject.problem.model.searched.items():
        rule = subject.problem.model.parameters[name]
        lengths = [x for x in choices.values() if type(x) is rule.kind]
        for value in lengths if callable(candidates) else candidates:
            if subject.steps_with(**{name: value}) == steps:
                return spelled({name: value})
    is_plain = subject.core and not (steps.kinds or steps.as_operand)
    is_general = is_plain and subject.tensors.keys() <= gemm.MODEL.inputs.keys()
    return f"model gemm with {spelled(choices)}" if is_general else ""


def legal_settings(subject: Multiplying) -> Iterator[Hypothesis]:
    if subject.core and subject.k:
        yield from _tilings(subject)
    yield from _switches(subject)
    if subject.core and subject.k:
        if subject.steps.is_plain:
            yield from (*_instructions(subject), *_promotions(subject), *_split_lengths(subject))
        yield from _library_kernels(subject)
    if (depth := subject.steps.scale_depth) and subject.k and subject.k % depth == 0:
        backwards = np.arange(subject.k).reshape(-1, depth)[::-1].ravel()
        text = "the blocks of K are added from the last to the first"
        yield Hypothesis(LEGAL, text, partial(along_k, backwards))


def _switches(subject: Multiplying) -> Iterator[Hypothesis]:
    names = open_switches(subject.steps, subject.tensors)
    changes = [
        {name: x for name, x in zip(names, values, strict=True) if x != getattr(subject.steps, name)}
        for values in product(*(SWITCH_WORDS[name] for name in names))
    ]
    for change in sorted(changes, key=len):
        words = " and ".join(SWITCH_WORDS[name][value] for name, value in change.items())
        yield from setting(subject, LEGAL, words, **change)


def _instructions(subject: Multiplying) -> Iterator[Hypothesis]:
    """The model's settings that feed the tensor core another way, then instructions that add otherwise."""
    steps = subject.steps
    for name, candidates in subject.problem.model.searched.items():
        for value in () if callable(candidates) else candidates:
            if (other := subject.steps_with(**{name: value})) and other.as_operand != steps.as_operand:
                yield from setting(subject, LEGAL, "the tiles take another instruction", **{name: value})
    for instruction in get_args(Instruction):
        try:
            core = replace(steps, instruction=instruction).core(steps.operands(subject.tensors))
        except InputError:
            continue
        if (
            core
            and subject.core
            and replace(subject.core, instruction=instruction, evidence=core.evidence) != core
        ):
            yield from setting(subject, LEGAL, f"the instruction is {instruction}", instruction=instruction)


def _promotions(subject: Multiplying) -> Iterator[Hypothesis]:
    k, own = subject.k, subject.steps.cut(subject.k).chain_length
    for interval in _INTERVALS:
        if (interval or 0) < k and (interval or k) != min(own, k):
            is_late = subject.promotes_sums and (interval or k) > max(own, SCALE_BLOCK)
            when = f"every {interval} of K" if interval else "only at the end"
            words = f"the tensor core's sum is promoted to float32 {when}"
            yield from setting(subject, "late_promotion" if is_late else LEGAL, words, promote_every=interval)


def _split_lengths(subject: Multiplying) -> Iterator[Hypothesis]:
    k, units = subject.k, (SCALE_BLOCK, 512, 256) if subject.steps.scales_chains else (64, 128, 32)
    lengths = [ceil_div(ceil_div(k, count), unit) * unit for count in _SPLIT_COUNTS for unit in units]
    for length in dict.fromkeys(length if length < k else None for length in lengths):
        words = f"K is cut into {ceil_div(k, length)} splits" if length else "K is not split"
        yield from setting(subject, LEGAL, words, split_length=length)


def _library_kernels(subject: Multiplying) -> Iterator[Hypothesis]:
    """Those that the model lists. Float32 operands may have met cuBLAS's under any model."""
    problem, whose = subject.problem, ""
    if problem.model is gemm.MODEL and problem.inputs["a"].dtype == F32.dtype and not subject.steps.scaling:
        problem = Problem(torch_matmul.MODEL, problem.inputs, {"out_dtype": subject.steps.out_dtype})
        whose = f"model {problem.model.name} with "
    defaults = {name: problem.model.parameters[name].default for name in problem.model.searched}
    for recipe in problem.model.recipes(problem):
        params = {**defaults, **recipe}
        try:
            steps = problem.with_params(**params).plan.steps
        except InputError:
            continue
        changed = {name: x for name, x in params.items() if x != problem.params.get(name, defaults[name])}
        if steps != subject.steps:
            text = f"cuBLAS picks another kernel ({whose}{spelled(changed) or 'its defaults'})"
            yield Hypothesis(LEGAL, text, partial(Replay.set, **vars(steps)), is_recipe=True)


def _tilings(subject: Multiplying) -> Iterator[Hypothesis]:
    """For a model that deals tiles of K out to its splits and K groups."""
    steps, names = subject.steps, ("splits", "k_groups", "tile_k")
    if not subject.steps_with(**{name: getattr(steps, name) for name in names}):
        return
    tilings = product((*_SPLIT_COUNTS, 64, steps.splits), (1, 2, 4), (16, 32, 64, 128, 256))
    changes = [
        {name: x for name, x in zip(names, tiling, strict=True) if x != getattr(steps, name)}
        for tiling in dict.fromkeys(tilings)
        if tiling[0] <= ceil_div(subject.k, tiling[2]) and tiling[2] >= 16 * tiling[1]
    ]
    for change in sorted(changes, key=len):
        if len(change) < 3 or change["splits"] <= 8:
            yield from setting(subject, LEGAL, "K is cut up in another way", **change)
    text = "the first splits get the extra tiles of K"
    yield Hypothesis(LEGAL, text, partial(Replay.overriding, cut=_longer_first))
    length = ceil_div(ceil_div(subject.k, steps.tile_k), steps.splits) * steps.tile_k
    text = "all splits but the last are equally long"
    yield Hypothesis(LEGAL, text, partial(Replay.set, split_length=length))


def _longer_first(steps: Gemm, k: int) -> Cut:
    usual = Gemm.cut(steps, k)
    longer = usual.split_length + usual.longer_by
    count = ceil_div(max(k - usual.longer_from, 0), longer)
    return Cut(k, usual.chain_length, longer, count * longer, -usual.longer_by)
