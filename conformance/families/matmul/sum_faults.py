"""How a matrix kernel cuts up K and adds the pieces: the legal choices, and the faults."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.kinds import LEGAL, Kind
from zeroulp.conformance.diagnosis.replay import Change, Hypothesis, Replay
from zeroulp.conformance.diagnosis.stores import through
from zeroulp.conformance.families.matmul.operand_faults import along_k
from zeroulp.conformance.families.matmul.subject import Product, b_rows, by_block
from zeroulp.simulator.architectures import tensor_core
from zeroulp.simulator.formats import Array
from zeroulp.simulator.models.matmul.gemm import BY_BLOCK
from zeroulp.simulator.models.matmul.lmdeploy_gemm import cut_k
from zeroulp.simulator.models.matmul.torch_scaled_mm import recipe
from zeroulp.simulator.models.matrices import SCALE_BLOCK, ceil_div

Reduction = Callable[[Replay, list[Array]], Array]
_HALVES = ("f16", "bf16")
_GEMM_WORDS = {
    ("fused", False): "each block's multiply and add are not fused",
    ("fused", True): "each block's multiply and add are fused",
    ("scale_order", "product"): "the two scales are multiplied first",
    ("scale_order", "a_first"): "A's scale is applied first",
    ("scale_order", "b_first"): "B's scale is applied first",
    ("ftz", True): "float32 subnormals are flushed",
    ("ftz", False): "float32 subnormals are kept",
}


def setting(kind: Kind, words: str, model: str = "", /, **params: Any) -> Hypothesis:
    """A hypothesis that is only other parameters, of `model` if the problem's own model lacks them."""
    spelled = ", ".join(f"{name}={str(value).lower()}" for name, value in params.items())
    of_model = f"model {model} with " if model else ""
    return Hypothesis(kind, f"{words} ({of_model}{spelled})", lambda r: r.set(**params))


def _gemm_settings(subject: Product) -> Iterator[Hypothesis]:
    p, k, model = subject.params, subject.k, "gemm" * (subject.model != "gemm")
    blocks = p["scaling"] in BY_BLOCK
    now = {"fused": True, "scale_order": "product"} | {
        name: p[name] for name in ("fused", "scale_order", "ftz") if name in p
    }
    orders = ("product", "a_first", "b_first") if p["scaling"] else ("product",)
    choices = [
        dict(zip(now, values, strict=True))
        for values in product((True, False)[: 1 + blocks], orders, (False, True))
    ]
    changes = [{name: value for name, value in choice.items() if value != now[name]} for choice in choices]
    if subject.model == "torch.scaled_mm" and p["scaling"] == "row":
        order = "b_first" if p["scale_order"] == "a_first" else "a_first"
        changes.remove({"scale_order": order})
        words = f"{_GEMM_WORDS['scale_order', order]}, which depends on the shape and the version of cuBLAS"
        yield setting(LEGAL, words, scale_order=order)
    for change in sorted(filter(None, changes), key=len):
        yield setting(LEGAL, " and ".join(_GEMM_WORDS[item] for item in change.items()), model, **change)

    interval = p.get("promote_every") or (SCALE_BLOCK if blocks else k)
    for other in (None, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096):
        if (other or 0) < k and min(other or k, k) != min(interval, k):
            late = subject.is_fp8 and (other or k) > max(interval, SCALE_BLOCK)
            when = f"every {other} of K" if other else "only at the end"
            words = f"the tensor core's sum is promoted to float32 {when}"
            if subject.model == "torch.scaled_mm" and other is None:
                words += ", as with fast_accum"
            yield setting("late_promotion" if late else LEGAL, words, model, promote_every=other)
    units = (SCALE_BLOCK, 512, 256) if blocks else (64, 128, 32)
    lengths = [
        ceil_div(ceil_div(k, count), unit) * unit for count in (*range(1, 17), 24, 32) for unit in units
    ]
    for length in dict.fromkeys(length if length < k else None for length in lengths):
        if length != p.get("split_length"):
            words = f"K is cut into {ceil_div(k, length)} splits" if length else "K is not split"
            own = subject.model in ("torch.matmul", "torch.scaled_mm")
            split = setting(LEGAL, words, "" if own else model, split_length=length)
            if subject.model == "torch.scaled_mm":  # cuBLAS finishes a split sum in another kernel
                plus_zero = recipe(p["scaling"], p.get("fast_accum", False), length is not None)["plus_zero"]
                split = replace(split, change=partial(Replay.set, split_length=length, plus_zero=plus_zero))
            yield split
    for name, words in (
        ("fused_bias", "the bias is {}fused"),
        ("plus_zero", "a result of −0 does {}become +0"),
    ):
        yield setting(LEGAL, words.format("not " * p.get(name, False)), model, **{name: not p.get(name)})
    if blocks and k % SCALE_BLOCK == 0:
        backwards = np.arange(k).reshape(-1, SCALE_BLOCK)[::-1].ravel()
        yield Hypothesis(
            LEGAL, "the blocks of K are added from the last to the first", partial(along_k, backwards)
        )


def _split_k_settings(subject: Product) -> Iterator[Hypothesis]:
    now = {
        name: subject.params.get(name, default)
        for name, default in (("splits", 1), ("k_groups", 1), ("tile_k", 64))
    }
    choices = product((*range(1, 17), 24, 32, 64, now["splits"]), (1, 2, 4), (16, 32, 64, 128, 256))
    changes = [
        {name: value for name, value in zip(now, choice, strict=True) if value != now[name]}
        for choice in dict.fromkeys(choices)
        if choice[0] <= ceil_div(subject.k, choice[2]) and choice[2] >= 16 * choice[1]
    ]
    for change in sorted(filter(None, changes), key=len):
        if len(change) < 3 or change["splits"] <= 8:
            yield setting(LEGAL, "K is cut up in another way", **change)
    for words, cut in (
        ("the first splits get the extra tiles of K", np.array_split),
        ("all splits but the last are equally long", _equally),
    ):
        yield Hypothesis(LEGAL, words, partial(_recut, cut))


def _equally(tiles: Array, splits: int) -> list[Array]:
    return np.split(tiles, range(each := ceil_div(len(tiles), splits), len(tiles), each))


def _recut(cut: Callable[[Array, int], list[Array]], r: Replay) -> Replay:
    def compute(now: Replay) -> Array:
        tile = np.arange(now.tensors["a"].shape[1]) // now.params.get("tile_k", 64)
        pieces = (
            np.flatnonzero(np.isin(tile, tiles)) for tiles in cut(np.unique(tile), now.params["splits"])
        )
        return _in_order(
            now, [np.asarray(r.compute(along_k(ks, now).set(splits=1))) for ks in pieces if len(ks)]
        )

    return replace(r, compute=compute)


def _slices(count: int | None, r: Replay) -> list[Array]:
    """The sums of the problem's own splits, or of so many others."""
    if "partials" in r.tensors:
        return list(r.tensors["partials"])
    k, unit = r.tensors["a"].shape[1], SCALE_BLOCK if by_block(r) else 64
    if r.params.get("longer_last") or ("scaling" not in r.params and "splits" in r.params):
        depth = r.params.get("longer_last") or r.params.get("tile_k", 64)
        cuts = [ks for (ks,) in cut_k(k, depth, 1, count or r.params["splits"])]
    else:
        length = ceil_div(ceil_div(k, count), unit) * unit if count else r.params["split_length"]
        cuts = np.split(np.arange(k), range(length, k, length))
    pieces = (along_k(ks, r).set(splits=1, split_length=None) for ks in cuts)
    return [np.asarray(piece.compute(piece), np.float32) for piece in pieces]


def _reduced(count: int | None, reduction: Reduction, finished: bool, r: Replay) -> Replay:
    """`finished` means that the reduction takes in the epilogue."""

    def compute(now: Replay) -> Array:
        inner = replace(now, compute=r.compute, finish=r.finish)
        return reduction(inner, _slices(count, inner))

    return replace(r, compute=compute, finish=(lambda _, x: x) if finished else r.finish)


def _in_order(r: Replay, terms: Sequence[Array]) -> Array:
    add = partial(r.oracle.add, ftz=r.params.get("ftz", True))
    return reduce(add, terms, np.zeros_like(terms[0])) if len(terms) > 1 else terms[0]


def _as_tree(r: Replay, terms: Sequence[Array]) -> Array:
    return (
        terms[0]
        if len(terms) == 1
        else _as_tree(r, [_in_order(r, terms[i : i + 2]) for i in range(0, len(terms), 2)])
    )


def _narrow_sum(name: str, each: bool, running: bool, r: Replay, terms: Sequence[Array]) -> Array:
    terms = [through(term, name) for term in terms] if each else terms
    return reduce(lambda total, term: _in_order(r, [through(total, name) if running else total, term]), terms)


def _all_but_last(name: str, r: Replay, terms: list[Array]) -> Array:
    return _in_order(r, [*(through(term, name) for term in terms[:-1]), terms[-1]])


def _finishing_each(reduction: Reduction, r: Replay, terms: list[Array]) -> Array:
    return reduction(r, [r.finish(r, term) for term in terms])


def _picked(pick: Callable[[list[Array]], list[Array]], r: Replay, terms: list[Array]) -> Array:
    return _in_order(r, pick(terms) or [np.zeros_like(terms[0])])


def _addend(r: Replay) -> Array:
    """What the epilogue adds to a sum of zero, before any activation."""
    zeros = np.zeros((len(r.rows), len(b_rows(r))), np.float32)
    return r.finish(r.set(gated_silu=False), zeros)


def _adding_early(r: Replay, terms: list[Array]) -> Array:
    return _in_order(r, [*(_in_order(r, [term, _addend(r)]) for term in terms[:-1]), terms[-1]])


def _times(count: int, r: Replay) -> Replay:
    if "bias" in r.tensors:
        return r.put(bias=r.tensors["bias"] * np.float32(count))
    if "c" not in r.tensors or not r.params.get("beta"):
        return (
            r.put(scale_bias=r.tensors["scale_bias"] * np.array([1, count], np.float32))
            if "scale_bias" in r.tensors
            else r
        )
    return r.set(beta=r.params["beta"] * count)


def _slice_faults(subject: Product, count: int, own: bool) -> Iterator[Hypothesis]:
    def hypothesis(kind: Kind, text: str, reduction: Reduction, finished: bool = False) -> Hypothesis:
        text = text if own else f"K is cut into {count} splits, and {text}"
        return Hypothesis(kind, text, partial(_reduced, None if own else count, reduction, finished))

    if count > 2 and subject.family != "int8":
        yield hypothesis(
            LEGAL, "the splits are added from the last to the first", partial(_picked, lambda t: t[::-1])
        )
        yield hypothesis(LEGAL, "the splits are added as a tree", _as_tree)
    has_stages = subject.family != "gemm" or subject.params["scaling"] in ("tensor", "row")
    for name in _HALVES:
        ways: dict[str, Reduction] = {
            f"each split's sum is kept in {name}": partial(_narrow_sum, name, True, False),
            f"the running sum over splits is kept in {name}": partial(_narrow_sum, name, False, True),
            f"the splits' sums are kept and added in {name}": partial(_narrow_sum, name, True, True),
            f"the sums of all splits but the last are kept in {name}": partial(_all_but_last, name),
        }
        for text, reduction in ways.items():
            yield hypothesis("narrow_partials", text, reduction)
            if has_stages and subject.family != "split_k":
                yield hypothesis(
                    "narrow_partials", f"{text}, already scaled", partial(_finishing_each, reduction), True
                )
    picks: dict[str, Callable[[list[Array]], list[Array]]] = {
        "only the last split counts": lambda t: t[-1:],
        "only the first split counts": lambda t: t[:1],
    }
    for s in sorted({*range(min(count, 16)), count - 1}):
        picks[f"split {s} is missing from the sum"] = partial(lambda s, t: t[:s] + t[s + 1 :], s)
        if own:
            picks[f"split {s} is added twice"] = partial(lambda s, t: t[: s + 1] + t[s:], s)
            picks[f"the sum starts again at split {s}"] = partial(lambda s, t: t[s:], s)
    for text, pick in picks.items():
        yield hypothesis("semaphore", text, partial(_picked, pick))
    if own:
        text = "the sum starts from the total that an earlier launch on the same inputs left"
        yield hypothesis("semaphore", text, partial(_picked, lambda t: t[:-1] + t))
    added = [name for name in ("bias", "c", "scale_bias") if name in subject.tensors]
    if has_stages:
        kind: Kind = "bias_per_slice" if added or subject.params.get("gated_silu") else LEGAL
        yield hypothesis(
            kind, "each split goes through the whole epilogue", partial(_finishing_each, _in_order), True
        )
    if added:
        what = "C" if added[0] == "c" else "the bias"
        yield hypothesis("bias_per_slice", f"{what} is added once for each split", _adding_early)
        yield Hypothesis(
            "bias_per_slice",
            f"{what} is added {count} times, as by each of {count} splits",
            partial(_times, count),
        )


def _block_walk(
    step: Callable[[Replay, Array, Callable[[Any], Array], Array], Array], span: int, last: bool, r: Replay
) -> Array:
    """`step` takes the total, the chain as a function of its accumulator, and the product of the scales."""
    a, b, u, v = (r.tensors[name] for name in ("a", "b", "scale_a", "scale_b"))
    core, total = (
        tensor_core(
            a,
            b,
            r.params.get("arch", "hopper"),
            r.params.get("instruction"),
            r.params.get("accumulator", "f32"),
        ),
        np.zeros((len(a), len(b)), np.float32),
    )
    for start in range(0, a.shape[1], span):
        ks, block = (
            slice(start, start + span),
            (min(start + span, a.shape[1]) - 1 if last else start) // SCALE_BLOCK,
        )
        scale = r.oracle.mul(u[:, block, None], v[:, block], ftz=r.params["ftz"])
        total = step(
            r, total, partial(lambda x, y, c: r.oracle.chain(x, y, c, core), a[:, ks], b[:, ks]), scale
        )
    return total


def _walking(step: Any, span: int = SCALE_BLOCK, last: bool = False) -> Change:
    return lambda r: replace(r, compute=partial(_block_walk, step, span, last))


def _promoted(r: Replay, total: Array, chain: Any, scale: Array) -> Array:
    return r.oracle.fma(scale, chain(None), total, ftz=r.params["ftz"])


def _never_cleared(r: Replay) -> Array:
    held: list[Any] = [None]

    def step(r: Replay, total: Array, chain: Any, scale: Array) -> Array:
        held[0] = chain(held[0])
        return _promoted(r, total, lambda _: held[0], scale)

    return _block_walk(step, SCALE_BLOCK, False, r)


def _block_faults(subject: Product) -> Iterator[Hypothesis]:
    text = "the sum never leaves the tensor core, and is divided by each block's scale and multiplied back"
    yield Hypothesis(
        "late_promotion", text, _walking(lambda r, total, chain, s: r.oracle.mul(chain(total / s), s))
    )
    for span, last in product((256, 512, 1024, subject.k), (False, True)):
        when = f"every {span} of K" if span < subject.k else "only at the end"
        text = f"the sum is promoted {when}, with the scales of its {'last' if last else 'first'} block"
        yield Hypothesis("late_promotion", text, _walking(_promoted, span, last))
    text = "each block's scale multiplies the whole running sum"
    yield Hypothesis(
        "stale_scale",
        text,
        _walking(lambda r, total, chain, s: r.oracle.mul(r.oracle.add(total, chain(None)), s)),
    )
    yield Hypothesis(
        "stale_scale",
        f"{text}, inside the tensor core",
        _walking(lambda r, total, chain, s: r.oracle.mul(chain(total), s)),
    )
    text = "the tensor core's accumulator is not cleared between blocks of K"
    yield Hypothesis("stale_scale", text, lambda r: replace(r, compute=_never_cleared))
    for name in _HALVES:
        running = _walking(partial(lambda f, *step: through(_promoted(*step), f), name))
        yield Hypothesis("narrow_partials", f"the running sum is kept in {name} between blocks of K", running)
        each = _walking(
            partial(
                lambda f, r, total, chain, s: _promoted(r, total, lambda c: through(chain(c), f), s), name
            )
        )
        yield Hypothesis(
            "narrow_partials", f"each block's sum is rounded to {name} before it is scaled", each
        )
        scaled = _walking(
            partial(
                lambda f, r, total, chain, s: r.oracle.add(total, through(r.oracle.mul(chain(None), s), f)),
                name,
            )
        )
        yield Hypothesis("narrow_partials", f"each block's scaled sum is rounded to {name}", scaled)


def legal_settings(subject: Product) -> Iterator[Hypothesis]:
    if subject.family == "gemm":
        yield from _gemm_settings(subject)
    elif subject.family == "split_k" and subject.k:
        yield from _split_k_settings(subject)


def sum_faults(subject: Product) -> Iterator[Hypothesis]:
    p = subject.params
    if "partials" in subject.tensors:
        own = len(subject.tensors["partials"])
    elif subject.family == "split_k":
        own = min(p["splits"], ceil_div(subject.k, p.get("tile_k", 64)))
    else:
        own = ceil_div(subject.k, p.get("split_length") or subject.k)
    if own > 1:
        yield from _slice_faults(subject, own, True)
    for count in (2, 3, 4, 8) if own == 1 else ():
        if count <= ceil_div(subject.k, 64):
            yield from _slice_faults(subject, count, False)
    for count, depth in product((2, 3, 4), (128, 64)) if own == 1 and subject.family == "gemm" else ():
        if subject.k > count * depth and (depth == SCALE_BLOCK or p["scaling"] not in BY_BLOCK):
            plain = Hypothesis(
                LEGAL, f"K is cut into {count} splits", partial(_reduced, count, _in_order, False)
            )
            for h in (
                plain,
                *(h for h in _slice_faults(subject, count, False) if h.kind == "narrow_partials"),
            ):
                text = h.text.replace("splits", f"splits of whole {depth}s, the last ones longer", 1)
                yield Hypothesis(
                    h.kind, text, partial(lambda f, n, r: f(r.set(longer_last=n)), h.change, depth)
                )
    if p.get("scaling") in BY_BLOCK:
        yield from _block_faults(subject)
