"""Where a kernel went wrong, and why. A cause is tested by replaying the oracle with it, on every output."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from zeroulp.conformance.diagnosis.hints import hints
from zeroulp.conformance.diagnosis.kinds import LEGAL
from zeroulp.conformance.diagnosis.moves import move_faults, unwritten
from zeroulp.conformance.diagnosis.place import Tiles, extent, is_rearranged
from zeroulp.conformance.diagnosis.replay import Hypothesis, Subject, Tensors
from zeroulp.conformance.diagnosis.search import Search
from zeroulp.conformance.diagnosis.stores import gain_faults, store_faults
from zeroulp.conformance.families.attention.cache_faults import cache_faults
from zeroulp.conformance.families.attention.decode import Decoding
from zeroulp.conformance.families.attention.flash import Flashing, flash_faults
from zeroulp.conformance.families.attention.softmax_faults import legal_softmaxes, softmax_faults
from zeroulp.conformance.families.matmul.epilogue_faults import epilogue_faults, legal_epilogues
from zeroulp.conformance.families.matmul.operand_faults import format_faults, k_faults, order_faults
from zeroulp.conformance.families.matmul.scale_faults import scale_faults
from zeroulp.conformance.families.matmul.subject import FAMILIES, Product
from zeroulp.conformance.families.matmul.sum_faults import legal_settings, sum_faults
from zeroulp.conformance.families.quantise.subject import Conversion, Quantising, quantiser_faults
from zeroulp.conformance.results import Cause, Difference, Result
from zeroulp.simulator.formats import Array, find_format
from zeroulp.simulator.layouts.core import Layout
from zeroulp.simulator.layouts.tiles import mma_tile, wgmma_tile
from zeroulp.simulator.models.registry import Problem
from zeroulp.simulator.oracles import Oracle

_SUBJECTS = {
    **dict.fromkeys(FAMILIES, Product),
    "lmdeploy.decode_attention": Decoding,
    "lmdeploy.quantize_fp8": Quantising,
    "lmdeploy.quantize_kv": Quantising,
    "torch.flash_attention": Flashing,
    "convert": Conversion,
}
_UNKNOWN = Cause("unknown", "no known fault or legal variant reproduces these bits", False)


def diagnose(
    result: Result,
    got: Mapping[str, Array],
    want: Mapping[str, Array],
    problem: Problem | None,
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
        subject = subject_of(problem, got, {name: want[name] for name in own}, oracle)
        tiles = _tiles(subject, tile)
        found = _causes(subject, tiles, partial(_randomised, problem, subject))
    if "locks" in failed:  # the one output that no model has, and whose right value is known
        text = "the split-K locks are not back at zero, so the next launch on this workspace will go wrong"
        found = [Cause("semaphore", text, failed == ["locks"]), *(found if own != ["locks"] else [])]
    elif set(failed) - set(own):  # the replays say nothing of those
        found = [replace(cause, proved=False) for cause in found]
    rearranged = ["right values in wrong places"] if is_rearranged(subject) else []
    return replace(
        result,
        place=[
            f"in {' and '.join(failed)}, " * (failed != ["out"]) + extent(subject),
            *(tiles.patterns() if tiles else ()),
            *rearranged,
        ],
        causes=result.causes + found,
        first=[
            replace(first, where=_owner(subject, tiles, first)) if first.tensor in own else first
            for first in result.first
        ],
        tensors=[
            replace(t, map=replace(t.map, tile=list(tiles.shape)))
            if tiles and t.map and t.tensor == "out"
            else t
            for t in result.tensors
        ],
    )


def subject_of(problem: Problem | None, got: Tensors, want: Tensors, oracle: Oracle) -> Subject:
    """The first output becomes `out`, with a row for each run along its last axis."""
    first, *others = want
    height = max(want[first].size // max(want[first].shape[-1], 1), 1) if want[first].ndim else 1
    by_blocks = problem is not None and problem.model.name == "lmdeploy.quantize_fp8"
    got, want = (
        {"out": x[first].reshape(height, -1)}
        | {name: x[name] if by_blocks else x[name].reshape(height, -1) for name in others}
        for x in (got, want)
    )
    quiet = replace(oracle, on_progress=lambda _: None)
    if problem is None or problem.model.name not in _SUBJECTS:
        return Subject(got, want, quiet)
    return _SUBJECTS[problem.model.name](problem, got, want, quiet)


def hypotheses(subject: Subject) -> Iterator[Hypothesis]:
    """Legal variants come first, so that one which fits is never called a bug."""
    if isinstance(subject, Product):
        yield from (
            (*legal_settings(subject), *legal_epilogues(subject))
            if subject.k or subject.family != "gemm"
            else ()
        )
    elif isinstance(subject, Decoding):
        yield from legal_softmaxes(subject)
    elif isinstance(subject, Flashing):
        yield from flash_faults(subject)
    elif isinstance(subject, Quantising):
        yield from quantiser_faults(subject)
    yield from move_faults(subject)
    if type(subject) is not Subject:
        yield from store_faults(subject)
    if isinstance(subject, Product):
        sums = [sum_faults, epilogue_faults] if subject.k or "partials" in subject.tensors else []
        operands = [scale_faults, format_faults, k_faults, order_faults] if subject.k else []
        for faults in sums + operands if subject.family == "split_k" else operands + sums:
            yield from faults(subject)
    elif isinstance(subject, Decoding):
        yield from (*softmax_faults(subject), *cache_faults(subject))
    if type(subject) is not Subject:
        yield from gain_faults(subject)
    yield from unwritten(subject)


def _randomised(problem: Problem | None, subject: Subject) -> Subject:
    """The same shapes and parameters with random values, as a correct kernel would give them."""
    draw = np.random.default_rng(0)

    def like(x: Array) -> Array:
        fmt = find_format(x.dtype)
        if x.dtype.kind in "iu" and x.itemsize > 1:  # lengths, offsets and indices
            return x
        if x.dtype == np.int8:
            return draw.integers(-128, 128, x.shape, np.int8)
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
    return subject_of(problem, right, right, subject.oracle)


def _causes(subject: Subject, tiles: Tiles | None, randomised: Callable[[], Subject]) -> list[Cause]:
    search = Search(subject, list(hypotheses(subject)), tiles.shape if tiles else None, randomised)
    if found := search.exact_fits():
        return found
    found = list(islice(search.near_misses(), 2))
    guesses = ("race", "page_address") if found else ()  # a replay that comes near says more
    shapes = (Cause(kind, text, False, kind == LEGAL) for kind, text in hints(subject) if kind not in guesses)
    return [_UNKNOWN, *found, *shapes]


def _tiles(subject: Subject, layout: Layout | None) -> Tiles | None:
    if not isinstance(subject, Product) or subject.params.get("gated_silu"):
        return None
    if subject.family == "gemm":
        usual = wgmma_tile(128, 96 if subject.model == "lmdeploy.gemm_fp8" else 128)
    else:
        usual = mma_tile()
    return Tiles(subject, layout or usual, layout is None)


def _owner(subject: Subject, tiles: Tiles | None, first: Difference) -> str:
    if isinstance(subject, Decoding):
        sequence, head = first.index[:2]
        kv_head = head // (subject.heads // subject.kv_heads)
        return f"sequence {sequence} (length {subject.lengths[sequence]}), head {head}, KV head {kv_head}"
    if isinstance(subject, Flashing):
        sequence, head, query = first.index[:3]
        return f"sequence {sequence}, head {head}, KV head {head // subject.group}, query {query}"
    if tiles is None:
        return ""
    *batch, row, column = first.index
    return tiles.owner(row + (subject.parts[batch[0]].origin if batch else 0), column)
