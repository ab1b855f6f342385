"""From a failed comparison to its place and its causes, for any operator family."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.hints import hints
from zeroulp.conformance.diagnosis.kinds import GUESSES, LEGAL
from zeroulp.conformance.diagnosis.moves import move_faults, unwritten
from zeroulp.conformance.diagnosis.place import Tiles, extent, is_rearranged
from zeroulp.conformance.diagnosis.replay import Hint, Hypothesis, Subject, both
from zeroulp.conformance.diagnosis.rounding import Bands, weigh_rounding
from zeroulp.conformance.diagnosis.search import Search, outputs_under
from zeroulp.conformance.diagnosis.stores import gain_faults, store_faults
from zeroulp.conformance.diagnosis.time_limit import CUT_SHORT, OutOfTime, check_time
from zeroulp.conformance.results import Cause, Comparison, Result
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, find_format
from zeroulp.simulator.layouts.core import Layout
from zeroulp.simulator.models.model import Problem, Tensors
from zeroulp.simulator.oracles import Oracle

_UNKNOWN = Cause("unknown", "no known fault or legal variant reproduces these bits", False)


@dataclass(frozen=True)
class KnownFaults:
    """What diagnosis needs of an operator family."""

    subject: Callable[[Problem, Tensors, Tensors, Oracle], Subject] | None = None
    """Makes a failed comparison ready for replays, from the problem and the outputs got and wanted."""
    hypotheses: Callable[[Any], Iterable[Hypothesis]] = lambda subject: ()
    """The legal variants and the faults to try on such a subject."""
    telltales: Mapping[str, Hint] = field(default_factory=dict)
    """Outputs that its kernels have beyond their models', and what a mismatch in each shows."""
    bands: Bands | None = None
    """Its bound on what rounding can do to `out`."""


def with_rounding(
    result: Result, got: Tensors, want: Tensors, problem: Problem | None, family: KnownFaults, oracle: Oracle
) -> Result:
    """The result with `within_rounding`, if `out` differs and the family has a bound."""
    if not (problem and family.bands and any(x.tensor == "out" and x.mismatches for x in result.tensors)):
        return result
    with np.errstate(all="ignore"):
        subject = subject_of(problem, family, got, {"out": want["out"]}, oracle)
        return weigh_rounding(result, subject, family.bands, want["out"].shape)


def diagnose(
    result: Result,
    got: Mapping[str, Array],
    want: Mapping[str, Array],
    problem: Problem | None,
    family: KnownFaults,
    oracle: Oracle,
    tile: Layout | None = None,
) -> Result:
    """The result with the place and the causes of its mismatches."""
    failed = [tensor.tensor for tensor in result.tensors if tensor.mismatches]
    if not failed:
        return result
    own = [name for name in problem.model.all_outputs if name in want] if problem else []
    if not set(own) & set(failed):
        problem, own = None, failed[:1]
    with np.errstate(all="ignore"):
        subject = subject_of(problem, family, got, {name: want[name] for name in own}, oracle)
        tiles = Tiles(subject, tile or subject.usual_tile, tile is None) if subject.usual_tile else None
        explained = problem is None and own[0] in family.telltales
        found = [] if explained else _causes(subject, problem, family, tiles, result.within_rounding)
    shown = [Cause(*hint, failed == [name]) for name, hint in family.telltales.items() if name in failed]
    if not shown and set(failed) - set(own):  # the replays say nothing of those
        found = [replace(cause, proved=False) for cause in found]
    place = [extent(subject) if failed == ["out"] else f"in {' and '.join(failed)}, {extent(subject)}"]
    tensors, owner = result.tensors, subject.owner
    if tiles:
        place += tiles.patterns()
        tensors, owner = [_with_tile(tensor, tiles) for tensor in tensors], tiles.owner
    if is_rearranged(subject):
        place.append("right values in wrong places")
    first = [replace(x, where=owner(x.index)) if x.tensor in own else x for x in result.first]
    return replace(result, place=place, causes=result.causes + shown + found, first=first, tensors=tensors)


def _with_tile(tensor: Comparison, tiles: Tiles) -> Comparison:
    if tensor.tensor != "out" or not tensor.map:
        return tensor
    return replace(tensor, map=replace(tensor.map, tile=list(tiles.shape)))


def subject_of(
    problem: Problem | None, family: KnownFaults, got: Tensors, want: Tensors, oracle: Oracle
) -> Subject:
    """The first output of `want` becomes `out`."""
    first, *others = want
    got, want = ({"out": x[first]} | {name: x[name] for name in others} for x in (got, want))
    quiet = replace(oracle, on_progress=lambda _: check_time())
    if problem is None or family.subject is None:
        return Subject(got, want, quiet)
    return family.subject(problem, got, want, quiet)


def hypotheses(subject: Subject, family: KnownFaults) -> Iterator[Hypothesis]:
    """Of two that say the same, the earlier is named."""
    yield from move_faults(subject)
    if subject.steps is not None:
        yield from store_faults(subject) if subject.has_last_rounding else ()
        yield from family.hypotheses(subject)
        yield from gain_faults(subject) if subject.has_last_rounding else ()
    yield from unwritten(subject)


def _random_like(x: Array, draw: np.random.Generator) -> Array:
    fmt = find_format(x.dtype)
    if x.dtype.kind in "iu" and x.itemsize > 1:  # lengths, offsets and indices
        return x
    if x.dtype == np.int8:
        return draw.integers(-128, 128, x.shape, np.int8)
    if fmt and not fmt.signed and fmt.exponent_bits:  # powers of two
        return np.exp2(draw.integers(-2, 3, x.shape)).astype(x.dtype)
    if fmt and not fmt.signed:
        return draw.integers(1, 16, x.shape, np.uint8).astype(x.dtype)
    values = draw.random(x.shape, np.float32) * np.float32(4) - np.float32(2)
    return np.asarray(values + np.copysign(np.float32(0.125), values)).astype(x.dtype)


def _randomised(subject: Subject, problem: Problem | None, family: KnownFaults) -> Subject:
    """The same shapes and parameters with random values, as a correct kernel would give them."""
    draw = np.random.default_rng(0)
    if problem is None or subject.steps is None:
        right = {
            name: draw.integers(0, 256, x.nbytes, np.uint8).view(x.dtype).reshape(x.shape)
            for name, x in subject.want.items()
        }
        return Subject(right, right, subject.oracle)
    problem = replace(problem, inputs={name: _random_like(x, draw) for name, x in problem.inputs.items()})
    try:
        right = problem.predict(subject.oracle)
    except Exception as error:  # a user's model can raise anything on values that it did not expect
        raise InputError(f"the model does not run on random inputs: {error}") from None
    return subject_of(problem, family, right, right, subject.oracle)


def _beside(
    variant: Hypothesis,
    subject: Subject,
    family: KnownFaults,
    tile: tuple[int, int] | None,
    randomised: Callable[[], Subject],
) -> list[Cause]:
    """The fits for what a legal variant leaves wrong. Only that gives their place and their evidence."""
    try:
        rest = subject.expecting(outputs_under(variant, subject))
    except InputError:
        return []
    if not rest.wrong.any():
        return []
    others = (h for h in _in_time(hypotheses(rest, family)) if h.may_follow(variant))
    pairs = [replace(both(variant, h), is_filling=h.is_filling) for h in others]
    return Search(rest, pairs, tile, randomised).single_fits(len(pairs))


def _causes(
    subject: Subject,
    problem: Problem | None,
    family: KnownFaults,
    tiles: Tiles | None,
    within_rounding: bool | None,
) -> list[Cause]:
    randomised = partial(_randomised, subject, problem, family)
    tile = tiles.shape if tiles else None
    near: list[Cause] = []
    try:
        search = Search(subject, list(_in_time(hypotheses(subject, family))), tile, randomised)
        if found := search.single_fits():
            return found
        near = list(islice(search.near_misses(), 2))  # before the pairs, which may use up the time
        if found := _double_fits(search, subject, family, tile, randomised):
            return found
        ending = _UNKNOWN
    except OutOfTime:
        ending = CUT_SHORT
    hinted = [(kind, text) for kind, text in hints(subject) if not (near and kind in GUESSES)]
    if within_rounding is False:
        hinted = [(kind, text) for kind, text in hinted if kind != LEGAL]
    return [ending, *near, *(Cause(kind, text, False, kind == LEGAL) for kind, text in hinted)]


def _in_time(listed: Iterable[Hypothesis]) -> Iterator[Hypothesis]:
    """Some hypotheses take a search of their own to list."""
    check_time()
    for hypothesis in listed:
        check_time()
        yield hypothesis


def _double_fits(
    search: Search,
    subject: Subject,
    family: KnownFaults,
    tile: tuple[int, int] | None,
    randomised: Callable[[], Subject],
) -> list[Cause]:
    """What can be said of two hypotheses that give every bit together."""
    variant = search.likeliest_variant()
    found = _beside(variant, subject, family, tile, randomised) if variant else []
    if found and found[0].proved:
        return found
    # A fit beside the variant has met more rivals than a pair does, so no pair's bug overrules its doubts.
    pairs = search.pair_fits()
    return pairs if pairs and (not found or pairs[0].legal) else found
