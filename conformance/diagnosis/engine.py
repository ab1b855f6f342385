"""Where a kernel went wrong, and why. A cause is tested by replaying the oracle with it, on every output."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Protocol

import numpy as np

from zeroulp.conformance.diagnosis.hints import hints
from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.moves import move_faults, unwritten
from zeroulp.conformance.diagnosis.place import Tiles, extent, is_rearranged
from zeroulp.conformance.diagnosis.replay import Hypothesis, Subject, Tensors
from zeroulp.conformance.diagnosis.search import Search
from zeroulp.conformance.diagnosis.stores import gain_faults, store_faults
from zeroulp.conformance.results import Cause, Result
from zeroulp.simulator.formats import Array, find_format
from zeroulp.simulator.layouts.core import Layout
from zeroulp.simulator.models.model import Problem
from zeroulp.simulator.oracles import Oracle

_UNKNOWN = Cause("unknown", "no known fault or legal variant reproduces these bits", False)


class KnownFaults(Protocol):
    """What diagnosis needs of an operator family."""

    @property
    def subject(self) -> Callable[[Problem, Tensors, Tensors, Oracle], Subject] | None: ...

    @property
    def hypotheses(self) -> Callable[[Any], Iterable[Hypothesis]]: ...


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
        found = _causes(subject, family, tiles, partial(_randomised, problem, family, subject))
    if "locks" in failed:  # the one output that no model has, and whose right value is known
        text = "the split-K locks are not back at zero, so the next launch on this workspace will go wrong"
        found = [Cause("semaphore", text, failed == ["locks"]), *(found if own != ["locks"] else [])]
    elif set(failed) - set(own):  # the replays say nothing of those
        found = [replace(cause, proved=False) for cause in found]
    rearranged = ["right values in wrong places"] if is_rearranged(subject) else []
    return replace(
        result,
        place=[
            extent(subject) if failed == ["out"] else f"in {' and '.join(failed)}, {extent(subject)}",
            *(tiles.patterns() if tiles else ()),
            *rearranged,
        ],
        causes=result.causes + found,
        first=[
            replace(first, where=(tiles or subject).owner(first.index)) if first.tensor in own else first
            for first in result.first
        ],
        tensors=[
            replace(t, map=replace(t.map, tile=list(tiles.shape)))
            if tiles and t.map and t.tensor == "out"
            else t
            for t in result.tensors
        ],
    )


def subject_of(
    problem: Problem | None, family: KnownFaults, got: Tensors, want: Tensors, oracle: Oracle
) -> Subject:
    """The first output of `want` becomes `out`."""
    first, *others = want
    got, want = ({"out": x[first]} | {name: x[name] for name in others} for x in (got, want))
    quiet = replace(oracle, on_progress=lambda _: None)
    if problem is None or family.subject is None:
        return Subject(got, want, quiet)
    return family.subject(problem, got, want, quiet)


def hypotheses(subject: Subject, family: KnownFaults) -> Iterator[Hypothesis]:
    """Of two that say the same, the earlier is named."""
    yield from move_faults(subject)
    if type(subject) is not Subject:  # a model's steps can be replayed
        yield from store_faults(subject)
        yield from family.hypotheses(subject)
        yield from gain_faults(subject)
    yield from unwritten(subject)


def _randomised(problem: Problem | None, family: KnownFaults, subject: Subject) -> Subject:
    """The same shapes and parameters with random values, as a correct kernel would give them."""
    draw = np.random.default_rng(0)

    def like(x: Array) -> Array:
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

    if problem is None or type(subject) is Subject:
        right = {
            name: draw.integers(0, 256, x.nbytes, np.uint8).view(x.dtype).reshape(x.shape)
            for name, x in subject.want.items()
        }
        return Subject(right, right, subject.oracle)
    problem = replace(problem, inputs={name: like(x) for name, x in problem.inputs.items()})
    right = problem.predict(subject.oracle)
    return subject_of(problem, family, right, right, subject.oracle)


def _causes(
    subject: Subject, family: KnownFaults, tiles: Tiles | None, randomised: Callable[[], Subject]
) -> list[Cause]:
    search = Search(subject, list(hypotheses(subject, family)), tiles.shape if tiles else None, randomised)
    if found := search.exact_fits():
        return found
    found = list(islice(search.near_misses(), 2))
    guesses = ("race", "page_address") if found else ()  # a replay that comes near says more
    shapes = (Cause(kind, text, False, kind == LEGAL) for kind, text in hints(subject) if kind not in guesses)
    return [_UNKNOWN, *found, *shapes]
