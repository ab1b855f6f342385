"""Decode attention that reads the wrong tokens, heads or pages, or decodes its cache wrongly."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations, product
from typing import Any, get_args

import numpy as np

from zeroulp.conformance.diagnosis.kinds import Kind
from zeroulp.conformance.diagnosis.moves import filled
from zeroulp.conformance.diagnosis.replay import Change, Hypothesis, Replay, around
from zeroulp.conformance.diagnosis.stores import other_flavours
from zeroulp.conformance.families.attention.common_faults import PAGES, setting
from zeroulp.conformance.families.attention.decode import Decoding, KvHead, cache_names, heads_of
from zeroulp.conformance.families.scale_values import VALUE_FAULTS
from zeroulp.conformance.samples import evenly_spaced
from zeroulp.simulator.formats import (
    FORMATS,
    U4,
    Array,
    NibbleOrder,
    bits,
    get_format,
    pack_nibbles,
    unpack_nibbles,
    widen,
)
from zeroulp.simulator.layouts.attention import TILE_TOKENS
from zeroulp.simulator.matrices import ceil_div

Source = Callable[..., Array]
"""Takes a sequence's positions, and gives those that are read in their place."""

_SIDES = {"K": "k", "V": "v", "K and V": "kv"}
_CONFUSED_CODES = {"u4": ["e2m1"], "e2m1": ["u4"], "u8": ["e4m3"]}
_SCALE_PARTS = (("scale", "zero"), ("scale",))


def _reading(source: Source, *arguments: int, names: list[str] | None = None) -> Change:
    """These tensors, or all of the cache, are read at `source(positions, *arguments)`. Zeros follow them."""

    def change(r: Replay) -> Replay:
        length, x = len(r.tensors["k"]), r.tensors
        at = source(np.arange(length), *arguments).clip(0, length) if length else np.arange(0)
        return r.put(**{name: _with_zeros(x[name], 1)[at] for name in names or cache_names(x)})

    return change


def _with_zeros(x: Array, tokens: int) -> Array:
    return np.concatenate([x, np.zeros((tokens, *x.shape[1:]), x.dtype)])


def _of_sequence(which: Callable[[int], int], r: Replay) -> Replay:
    """Another sequence's tokens, as far as it has any. Its other slots hold zeros."""
    length, other = len(r.tensors["k"]), heads_of(r.parts[which(r.index)].tensors, r.rows)
    return r.put(**{name: _with_zeros(x, length)[:length] for name, x in other.items()})


def _with_next_token(r: Replay) -> Replay:
    if r.index == len(r.parts) - 1 or not len(r.tensors["k"]):
        return _reading(_one_more)(r)
    following = heads_of(r.parts[r.index + 1].tensors, r.rows)
    return r.put(
        **{name: np.concatenate([r.tensors[name], _with_zeros(x, 1)[:1]]) for name, x in following.items()}
    )


def _one_more(positions: Array) -> Array:
    return np.arange(len(positions) + 1)


def _rounded_up(positions: Array, size: int) -> Array:
    return np.arange(ceil_div(len(positions), size) * size)


def _length_faults(subject: Decoding) -> Iterator[Hypothesis]:
    fault, leak = partial(Hypothesis, "length_or_head"), partial(Hypothesis, "padding_leak")
    yield fault("the last token is dropped", _reading(lambda t: t[:-1]))
    yield fault("the first token is dropped", lambda r: r.set(window=max(len(r.tensors["k"]) - 1, 0)))
    yield fault("one token too many is read, and it holds zeros", _reading(_one_more))
    yield fault("one token too many is read, the next sequence's first", _with_next_token)
    yield fault("the last token counts twice", _reading(lambda t: np.append(t, t[-1])))
    for size in PAGES:
        text = f"the length is rounded down to a multiple of {size}"
        yield fault(text, _reading(lambda t, n: t[: len(t) // n * n], size))
        text = f"the length is rounded up to a multiple of {size}, over slots that hold zeros"
        yield leak(text, _reading(_rounded_up, size))
    for size in (16, 32, 64):
        text = f"slots past the end, up to a multiple of {size}, repeat the last token and are not masked"
        yield leak(text, _reading(lambda t, n: _rounded_up(t, n).clip(0, t[-1]), size))
    for size in (1 << power for power in range(4, 18) if 1 << power < max(subject.lengths)):
        yield setting("length_or_head", f"only the last {size} tokens count", window=size)
    if window := subject.steps.window:
        yield setting("length_or_head", "the window is ignored", window=0)
        yield setting("length_or_head", "the window is one token too long", window=window + 1)
        yield setting("length_or_head", "the window is one token too short", window=window - 1)


def _with_heads(sides: str, kv_head: KvHead, r: Replay) -> Replay:
    return r.put(**heads_of(r.whole, r.rows, sides, kv_head))


def _head_faults() -> Iterator[Hypothesis]:
    kv_heads: dict[str, KvHead] = {
        "h mod the number of KV heads": lambda h, group, count: h % count,
        "0": lambda h, group, count: h * 0,
        "h over the number of KV heads": lambda h, group, count: np.minimum(h // count, count - 1),
        "h, as far as there are any": lambda h, group, count: np.minimum(h, count - 1),
        "h over the group size, plus 1": lambda h, group, count: (h // group + 1) % count,
        "h over the group size, minus 1": lambda h, group, count: (h // group - 1) % count,
        "h + 1 over the group size": lambda h, group, count: np.minimum((h + 1) // group, count - 1),
    }
    for (words, kv_head), (name, sides) in product(kv_heads.items(), reversed(_SIDES.items())):
        text = f"query head h reads the {name} of KV head {words}"
        yield Hypothesis("length_or_head", text, partial(_with_heads, sides, kv_head))


def _crossed(sides: str, suffixes: list[str], r: Replay) -> Replay:
    """Each of the sides takes the other's tensors whose names end so."""
    other = {"k": "v", "v": "k"}
    sources = {side + end: other[side] + end for side, end in product(sides, suffixes)}
    return r.put(**{name: r.tensors[source] for name, source in sources.items() if name in r.tensors})


def _page_faults(subject: Decoding) -> Iterator[Hypothesis]:
    fault, last = partial(Hypothesis, "page_address"), len(subject.parts) - 1
    of_v = cache_names(subject.parts[0].tensors, "v")
    for size in (size for size in PAGES if size < max(subject.lengths)):
        each = f"each page of {size} tokens"
        yield fault(f"{each} is read from the sequence's first page", _reading(np.remainder, size))
        yield fault(f"{each} is read from the page before it", _reading(_lagging, size))
        yield fault(f"{each} is read from the page after it", _reading(np.add, size))
        text = f"{each} changes places with its neighbour, in K or V alone"
        yield fault(text, _reading(np.bitwise_xor, size, names=of_v))
    others: dict[str, Callable[[int], int]] = {
        "first": lambda i: 0,
        "previous": lambda i: max(i - 1, 0),
        "next": lambda i: min(i + 1, last),
    }
    for word, which in others.items() if last else ():
        yield fault(f"each sequence reads the {word} sequence's pages", partial(_of_sequence, which))
    pages = ceil_div(subject.lengths[subject.focus], TILE_TOKENS)
    for page in evenly_spaced(pages, 16).tolist() if pages > 1 else ():
        span = f"tokens {page * TILE_TOKENS} to {(page + 1) * TILE_TOKENS - 1}"
        zeros = _reading(lambda t, p: np.where(t // TILE_TOKENS == p, len(t), t), page)
        yield fault(f"{span} are read as zeros", zeros)
        first = _reading(lambda t, p: np.where(t // TILE_TOKENS == p, t % TILE_TOKENS, t), page)
        yield fault(f"{span} are read from the first page", first)


def _lagging(positions: Array, step: int) -> Array:
    return np.where(positions < step, positions, positions - step)


def _changed_cache(sides: str, change: Any, cache: Any, steps: Any, x: Any, side: str) -> Any:
    return change(cache(steps, x, side)) if side in sides else cache(steps, x, side)


def _codes(change: Callable[..., Array], *arguments: Any) -> Callable[[Any], Any]:
    return lambda cache: cache._replace(data=change(cache.data, *arguments))


def _values(field: str, change: Callable[[Array], Array], cache: Any) -> Any:
    values = getattr(cache, field)
    return cache._replace(**{field: change(values.astype(np.float32)).astype(values.dtype)})


def _signed(codes: Array) -> Array:
    shift = 8 - get_format(codes.dtype).width_bits
    return (bits(codes) << shift).view(np.int8) >> shift


def _repacked(codes: Array, written: NibbleOrder, read: NibbleOrder) -> Array:
    return unpack_nibbles(pack_nibbles(codes, written), U4, read).view(codes.dtype)


def _zero_point(sign: int, cache: Any) -> Any:
    codes = widen(cache.data) + sign * widen(cache.zero)[..., None]
    return cache._replace(data=codes, zero=np.zeros_like(cache.zero))


def _decoding_faults(subject: Decoding, name: str) -> Iterator[Hypothesis]:
    def fault(kind: Kind, what: str, words: str, change: Callable[[Any], Any]) -> Hypothesis:
        text = f"the {what} of {name} {words}"
        return Hypothesis(kind, text, around("cache", _changed_cache, _SIDES[name], change))

    fmt = get_format(subject.parts[0].tensors["k"].dtype)
    for other in other_flavours(fmt.name) + _CONFUSED_CODES.get(fmt.name, []):
        viewed = _codes(np.ndarray.view, FORMATS[other].dtype)
        yield fault("flavour", "codes", f"are read as {other}, not as {fmt.name}", viewed)
    if not subject.steps.quantised:
        return
    if not fmt.signed:
        yield fault("integer_width", "codes", "are read as signed", _codes(_signed))
    zero_fault = partial(fault, "nibble_or_zero")
    for written, read in permutations(get_args(NibbleOrder), 2) if fmt.width_bits == 4 else ():
        if "low_first" in (written, read) and (written, read) != ("high_first", "low_first"):
            words = f"are packed {written}, but read {read}"
            yield zero_fault("nibbles", words, _codes(_repacked, written, read))
    yield zero_fault("zeros", "are subtracted, not added", partial(_values, "zero", np.negative))
    yield zero_fault("zeros", "are ignored", partial(_values, "zero", np.zeros_like))
    yield zero_fault("codes", "are read as (code − zero)·scale", partial(_zero_point, -1))
    yield zero_fault("codes", "are read as (code + zero)·scale", partial(_zero_point, 1))
    words = "are exchanged with the zeros"
    yield fault("scale_layout", "scales", words, lambda x: x._replace(scale=x.zero, zero=x.scale))
    for kind, words, change in VALUE_FAULTS:
        yield fault(kind, "scales", words, partial(_values, "scale", change))


def _rearranged(names: list[str], change: Callable[[Array], Array], r: Replay) -> Replay:
    """`change` acts on the whole batch's tensor."""
    start, length = sum(len(part.tensors["k"]) for part in r.parts[: r.index]), len(r.whole["k"])
    heads = r.rows * r.whole["k"].shape[1] // len(r.whole["q"])
    batch = {name: change(np.concatenate([part.tensors[name] for part in r.parts])) for name in names}
    return r.put(**{name: x[start : start + length, heads] for name, x in batch.items()})


_SCALE_LAYOUTS: tuple[tuple[Kind, str, Callable[[Array], Array]], ...] = (
    ("scale_index", "come from KV head 0", lambda x: x[:, :1].repeat(x.shape[1], 1)),
    ("scale_layout", "are read as [heads, tokens]", lambda x: x.reshape(x.shape[::-1]).T),
    ("scale_layout", "are stored as [heads, tokens]", lambda x: x.T.reshape(x.shape)),
)
_SCALE_TOKENS: tuple[tuple[Kind, str, Source], ...] = (
    ("stale_scale", "the token before", lambda t: t - 1),
    ("stale_scale", "the tile before", partial(_lagging, step=TILE_TOKENS)),
    ("scale_index", "the next token", lambda t: t + 1),
    ("scale_index", "the first token of its tile", lambda t: t - t % TILE_TOKENS),
    ("scale_index", "the sequence's first token", np.zeros_like),
)


def _scale_place_faults(subject: Decoding) -> Iterator[Hypothesis]:
    for text, sides, ends in (
        ("K's and V's scales are exchanged", "kv", ["_scale"]),
        ("K's and V's scales and zeros are exchanged", "kv", ["_scale", "_zero"]),
        ("V is decoded with K's scale and zero", "v", ["_scale", "_zero"]),
        ("V is decoded with K's scale", "v", ["_scale"]),
        ("K is decoded with V's scale and zero", "k", ["_scale", "_zero"]),
        ("K is decoded with V's scale", "k", ["_scale"]),
    ):
        yield Hypothesis("scale_index", text, partial(_crossed, sides, ends))
    for name, sides in _SIDES.items():
        tensors = {parts: [f"{side}_{part}" for side in sides for part in parts] for parts in _SCALE_PARTS}
        for (kind, words, change), parts in product(_SCALE_LAYOUTS, tensors) if subject.kv_heads > 1 else ():
            text = f"the {'s and '.join(parts)}s of {name} {words}"
            yield Hypothesis(kind, text, partial(_rearranged, tensors[parts], change))
        for (kind, words, source), parts in product(_SCALE_TOKENS, tensors):
            text = f"each token of {name} takes the {' and '.join(parts)} of {words}"
            yield Hypothesis(kind, text, _reading(source, names=tensors[parts]))


def _nan_faults(nan: Array, splits: int) -> Iterator[Hypothesis]:
    def fault(kind: Kind, text: str, spoils: Callable[..., bool], *arguments: int) -> Hypothesis:
        """`spoils` takes a sequence's length, and then the arguments."""
        return Hypothesis(
            kind, text, lambda r: filled(nan, r) if spoils(len(r.tensors["k"]), *arguments) else r
        )

    def has_empty_split(length: int) -> bool:
        tiles = ceil_div(length, TILE_TOKENS)
        return tiles == 0 or ceil_div(tiles, ceil_div(tiles, splits)) < splits

    yield fault("empty_split", "a sequence of length 0 gives NaN", lambda length: length == 0)
    if splits > 1:
        text = "a split with no tokens makes its sequence NaN"
        yield fault("empty_split", text, has_empty_split)
        yield fault("empty_split", f"{text}, unless all have none", lambda n: n > 0 and has_empty_split(n))
    for size in (64, 16, 32, 128, 256):
        text = f"NaN in the unused slots of a sequence's last {size} tokens reaches the output"
        yield fault("padding_leak", text, lambda length, n: length % n > 0, size)
    yield fault("empty_split", "a warp or lane with no tokens makes its sequence NaN", lambda n: 0 < n < 52)


def cache_faults(subject: Decoding) -> Iterator[Hypothesis]:
    if subject.one_value is not None and np.isnan(widen(subject.one_value)):
        yield from _nan_faults(subject.one_value, subject.steps.splits)
    yield from _length_faults(subject)
    if subject.kv_heads > 1:
        yield from _head_faults()
    yield Hypothesis("permutation", "K and V are exchanged", partial(_crossed, "kv", ["", "_scale", "_zero"]))
    for name in _SIDES:
        yield from _decoding_faults(subject, name)
    if subject.steps.quantised:
        yield from _scale_place_faults(subject)
    yield from _page_faults(subject)
