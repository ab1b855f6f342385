"""Attention that reads the wrong tokens, heads or pages, or decodes its cache wrongly."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any, get_args

import numpy as np

from zeroulp.conformance.diagnosis.kinds import Kind
from zeroulp.conformance.diagnosis.moves import filled
from zeroulp.conformance.diagnosis.replay import Hypothesis, Replay
from zeroulp.conformance.diagnosis.stores import other_flavours
from zeroulp.conformance.families.attention.decode import Decoding, cache_names, setting, with_heads
from zeroulp.conformance.families.attention.softmax_faults import altered
from zeroulp.conformance.families.matmul.scale_faults import VALUE_FAULTS
from zeroulp.conformance.samples import evenly_spaced
from zeroulp.simulator.formats import (
    FORMATS,
    U4,
    Array,
    NibbleOrder,
    bits,
    pack_nibbles,
    unpack_nibbles,
    widen,
)
from zeroulp.simulator.layouts.attention import TILE_TOKENS
from zeroulp.simulator.models.attention.lmdeploy_decode_attention import Block
from zeroulp.simulator.models.matrices import ceil_div

_SIDES = {"K": "k", "V": "v", "K and V": "kv"}
_PAGES = (16, 32, 64, 128, 256)


def _tokens(source: Callable[[Array], Array], r: Replay, names: list[str] | None = None) -> Replay:
    """`source` takes the positions, and gives those that are read. Past the end they hold zeros."""
    length = len(r.tensors["k"])
    at = source(np.arange(length)) if length else np.arange(0)
    padded = {
        name: np.concatenate([r.tensors[name], np.zeros_like(r.tensors[name][:1])])
        for name in names or cache_names(r.tensors)
    }
    return r.put(**{name: x[at.clip(0, length)] for name, x in padded.items()})


def _of_sequence(which: Callable[[int, int], int], r: Replay) -> Replay:
    """Another sequence's tokens, as far as it has any. Its other slots hold zeros."""
    other = replace(r, index=which(r.index, len(r.parts)))
    taken, length = (
        with_heads("kv", lambda heads, group, _: heads // group, other).tensors,
        len(r.tensors["k"]),
    )
    return r.put(
        **{
            name: np.concatenate([taken[name], np.zeros_like(r.tensors[name])])[:length]
            for name in cache_names(taken)
        }
    )


def _one_more(r: Replay) -> Replay:
    following = _of_sequence(lambda i, count: min(i + 1, count - 1), r).tensors
    last = r.index == len(r.parts) - 1
    return r.put(
        **{
            name: np.concatenate(
                [r.tensors[name], np.zeros_like(following[name][:1]) if last else following[name][:1]]
            )
            for name in cache_names(following)
        }
    )


def _length_faults(subject: Decoding) -> Iterator[Hypothesis]:
    yield Hypothesis("length_or_head", "the last token is dropped", partial(_tokens, lambda t: t[:-1]))
    yield Hypothesis(
        "length_or_head",
        "the first token is dropped",
        lambda r: r.set(window=max(len(r.tensors["k"]) - 1, 0)),
    )
    yield Hypothesis(
        "length_or_head",
        "one token too many is read, and it holds zeros",
        partial(_tokens, lambda t: np.arange(len(t) + 1)),
    )
    yield Hypothesis("length_or_head", "one token too many is read, the next sequence's first", _one_more)
    yield Hypothesis(
        "length_or_head", "the last token counts twice", partial(_tokens, lambda t: np.append(t, t[-1]))
    )
    for size in _PAGES:
        yield Hypothesis(
            "length_or_head",
            f"the length is rounded down to a multiple of {size}",
            partial(_tokens, partial(lambda n, t: t[: len(t) // n * n], size)),
        )
        yield Hypothesis(
            "padding_leak",
            f"the length is rounded up to a multiple of {size}, over slots that hold zeros",
            partial(_tokens, partial(lambda n, t: np.arange(ceil_div(len(t), n) * n), size)),
        )
    for size in (16, 32, 64):
        text = f"slots past the end, up to a multiple of {size}, repeat the last token and are not masked"
        repeating = partial(lambda n, t: np.arange(ceil_div(len(t), n) * n).clip(0, len(t) - 1), size)
        yield Hypothesis("padding_leak", text, partial(_tokens, repeating))
    for size in (size for size in (1 << power for power in range(4, 18)) if size < max(subject.lengths)):
        yield setting("length_or_head", f"only the last {size} tokens count", window=size)
    if window := subject.params.get("window"):
        yield setting("length_or_head", "the window is ignored", window=0)
        for step, word in ((1, "long"), (-1, "short")):
            yield setting("length_or_head", f"the window is one token too {word}", window=window + step)
    mappings: dict[str, Callable[[Array, int, int], Array]] = {
        "h mod the number of KV heads": lambda h, group, count: h % count,
        "0": lambda h, group, count: h * 0,
        "h over the number of KV heads": lambda h, group, count: np.minimum(h // count, count - 1),
        "h, as far as there are any": lambda h, group, count: np.minimum(h, count - 1),
        "h over the group size, plus 1": lambda h, group, count: (h // group + 1) % count,
        "h over the group size, minus 1": lambda h, group, count: (h // group - 1) % count,
        "h + 1 over the group size": lambda h, group, count: np.minimum((h + 1) // group, count - 1),
    }
    for words, mapping in mappings.items() if subject.kv_heads > 1 else ():
        for name, sides in reversed(_SIDES.items()):
            yield Hypothesis(
                "length_or_head",
                f"query head h reads the {name} of KV head {words}",
                partial(with_heads, sides, mapping),
            )
    yield Hypothesis("permutation", "K and V are exchanged", partial(_exchanged, ("", "_scale", "_zero")))


def _exchanged(parts: tuple[str, ...], r: Replay) -> Replay:
    return r.put(
        **{
            mine + part: r.tensors[other + part]
            for mine, other in ("kv", "vk")
            for part in parts
            if mine + part in r.tensors
        }
    )


def _page_faults(subject: Decoding) -> Iterator[Hypothesis]:
    sources: dict[str, Callable[[int, Array], Array]] = {
        "is read from the sequence's first page": lambda n, t: t % n,
        "is read from the page before it": lambda n, t: np.where(t < n, t, t - n),
        "is read from the page after it": lambda n, t: t + n,
        "changes places with its neighbour, in K or V alone": lambda n, t: t ^ n,
    }
    for size in (size for size in _PAGES if size < max(subject.lengths)):
        for words, source in sources.items():
            names = cache_names(subject.parts[0].tensors, "v" if "alone" in words else "kv")
            yield Hypothesis(
                "page_address",
                f"each page of {size} tokens {words}",
                partial(_tokens, partial(source, size), names=names),
            )
    others: dict[str, Callable[[int, int], int]] = {
        "first": lambda i, n: 0,
        "previous": lambda i, n: max(i - 1, 0),
        "next": lambda i, n: min(i + 1, n - 1),
    }
    for word, which in others.items() if len(subject.parts) > 1 else ():
        yield Hypothesis(
            "page_address", f"each sequence reads the {word} sequence's pages", partial(_of_sequence, which)
        )
    length = subject.lengths[subject.focus]
    pages = evenly_spaced(ceil_div(length, TILE_TOKENS), 16).tolist()
    for page in pages if length > TILE_TOKENS else ():
        inside = partial(lambda p, t: t // TILE_TOKENS == p, page)
        span = f"tokens {page * TILE_TOKENS} to {(page + 1) * TILE_TOKENS - 1}"
        yield Hypothesis(
            "page_address",
            f"{span} are read as zeros",
            partial(_tokens, partial(lambda f, t: np.where(f(t), len(t), t), inside)),
        )
        yield Hypothesis(
            "page_address",
            f"{span} are read from the first page",
            partial(_tokens, partial(lambda f, t: np.where(f(t), t % TILE_TOKENS, t), inside)),
        )


def _decoded(sides: str, change: Callable[[Any], Any], r: Replay) -> Replay:
    """The caches are changed after the model has checked them, so their codes may have any type."""

    def attend(original: Any, block: Block, *arguments: Any) -> Any:
        return original(replace(block, **{side: change(getattr(block, side)) for side in sides}), *arguments)

    return altered(attend=attend)(r)


def _codes(change: Callable[[Array], Array]) -> Callable[[Any], Any]:
    return lambda cache: replace(cache, data=change(cache.data))


def _field(name: str, change: Callable[[Array], Array]) -> Callable[[Any], Any]:
    return lambda cache: replace(cache, **{name: change(getattr(cache, name)).astype(cache.scale.dtype)})


def _repacked(written: NibbleOrder, read: NibbleOrder, x: Array) -> Array:
    return unpack_nibbles(pack_nibbles(x, written), FORMATS["u4"], read).view(x.dtype)


def _zero_point(sign: int, cache: Any) -> Any:
    return replace(
        cache, data=widen(cache.data) + sign * widen(cache.zero)[..., None], zero=np.zeros_like(cache.zero)
    )


def _decoding_faults(subject: Decoding) -> Iterator[tuple[Kind, str, Callable[[Any], Any]]]:
    fmt = FORMATS[subject.kv_format]
    for other in other_flavours(fmt.name) + {"u4": ["e2m1"], "e2m1": ["u4"], "u8": ["e4m3"]}.get(
        fmt.name, []
    ):
        yield (
            "flavour",
            f"codes are read as {other}, not as {fmt.name}",
            _codes(partial(np.ndarray.view, dtype=FORMATS[other].dtype)),
        )
    if not subject.quantised:
        return
    if not fmt.signed:
        shift = 4 * (fmt is U4)
        yield (
            "integer_width",
            "codes are read as signed",
            _codes(lambda x: (bits(x) << shift).view(np.int8) >> shift),
        )
    for written, read in permutations(get_args(NibbleOrder), 2) if fmt.width_bits == 4 else ():
        if "low_first" in (written, read) and (written, read) != ("high_first", "low_first"):
            yield (
                "nibble_or_zero",
                f"nibbles are packed {written}, but read {read}",
                _codes(partial(_repacked, written, read)),
            )
    yield "nibble_or_zero", "zeros are subtracted, not added", _field("zero", np.negative)
    yield "nibble_or_zero", "zeros are ignored", _field("zero", np.zeros_like)
    yield "nibble_or_zero", "codes are read as (code − zero)·scale", partial(_zero_point, -1)
    yield "nibble_or_zero", "codes are read as (code + zero)·scale", partial(_zero_point, 1)
    yield (
        "scale_layout",
        "scales are exchanged with the zeros",
        lambda cache: replace(cache, scale=cache.zero, zero=cache.scale),
    )
    for kind, words, change in VALUE_FAULTS:
        yield kind, f"scales {words}", _field("scale", partial(lambda f, x: f(x.astype(np.float32)), change))


def _scale_tokens(source: Callable[[Array], Array], sides: str, parts: tuple[str, ...], r: Replay) -> Replay:
    return _tokens(source, r, [f"{side}_{part}" for side in sides for part in parts])


def _rearranged(names: list[str], change: Callable[[Array], Array], r: Replay) -> Replay:
    """`change` acts on the whole batch's tensor."""
    start, length = sum(len(part.tensors["k"]) for part in r.parts[: r.index]), len(r.whole["k"])
    heads = r.rows * r.whole["k"].shape[1] // len(r.whole["q"])
    batch = {name: change(np.concatenate([part.tensors[name] for part in r.parts])) for name in names}
    return r.put(**{name: x[start : start + length, heads] for name, x in batch.items()})


def _scale_place_faults(subject: Decoding) -> Iterator[Hypothesis]:
    yield Hypothesis("scale_index", "K's and V's scales are exchanged", partial(_exchanged, ("_scale",)))
    yield Hypothesis(
        "scale_index", "K's and V's scales and zeros are exchanged", partial(_exchanged, ("_scale", "_zero"))
    )
    for mine, other in ("vk", "kv"):
        for parts in (("scale", "zero"), ("scale",)):
            text = f"{mine.upper()} is decoded with {other.upper()}'s {' and '.join(parts)}"
            yield Hypothesis(
                "scale_index",
                text,
                partial(
                    lambda m, o, ps, r: r.put(**{f"{m}_{p}": r.tensors[f"{o}_{p}"] for p in ps}),
                    mine,
                    other,
                    parts,
                ),
            )
    kind: Kind
    for name, sides in _SIDES.items():
        for words, change in (
            ("come from KV head 0", lambda x: x[:, :1].repeat(x.shape[1], 1)),
            ("are read as [heads, tokens]", lambda x: x.reshape(x.shape[::-1]).T),
            ("are stored as [heads, tokens]", lambda x: x.T.reshape(x.shape)),
        ):
            for parts in (("scale", "zero"), ("scale",)) if subject.kv_heads > 1 else ():
                text, names = (
                    f"the {'s and '.join(parts)}s of {name} {words}",
                    [f"{s}_{p}" for s in sides for p in parts],
                )
                yield Hypothesis(
                    "scale_index" if "0" in words else "scale_layout",
                    text,
                    partial(_rearranged, names, change),
                )
        for kind, words, source in (
            ("stale_scale", "the token before", lambda t: t - 1),
            ("stale_scale", "the tile before", lambda t: np.where(t < TILE_TOKENS, t, t - TILE_TOKENS)),
            ("scale_index", "the next token", lambda t: t + 1),
            ("scale_index", "the first token of its tile", lambda t: t - t % TILE_TOKENS),
            ("scale_index", "the sequence's first token", np.zeros_like),
        ):
            for parts in (("scale", "zero"), ("scale",)):
                text = f"each token of {name} takes the {' and '.join(parts)} of {words}"
                yield Hypothesis(kind, text, partial(_scale_tokens, source, sides, parts))


def _nan_where(nan: Array, condition: Callable[[int], bool], r: Replay) -> Replay:
    return filled(nan, r) if condition(len(r.tensors["k"])) else r


def _nan_faults(subject: Decoding) -> Iterator[Hypothesis]:
    splits, nan = subject.params.get("splits", 1), subject.one_value
    if nan is None or not np.isnan(widen(nan)):
        return

    def has_empty_split(length: int) -> bool:
        tiles = ceil_div(length, TILE_TOKENS)
        return tiles == 0 or ceil_div(tiles, ceil_div(tiles, splits)) < splits

    yield Hypothesis(
        "empty_split",
        "a sequence of length 0 gives NaN",
        partial(_nan_where, nan, lambda length: length == 0),
    )
    if splits > 1:
        yield Hypothesis(
            "empty_split",
            "a split with no tokens makes its sequence NaN",
            partial(_nan_where, nan, has_empty_split),
        )
        yield Hypothesis(
            "empty_split",
            "a split with no tokens makes its sequence NaN, unless all have none",
            partial(_nan_where, nan, lambda n: n > 0 and has_empty_split(n)),
        )
    for size in (64, 16, 32, 128, 256):
        text = f"NaN in the unused slots of a sequence's last {size} tokens reaches the output"
        yield Hypothesis(
            "padding_leak", text, partial(_nan_where, nan, partial(lambda n, length: length % n > 0, size))
        )
    yield Hypothesis(
        "empty_split",
        "a warp or lane with no tokens makes its sequence NaN",
        partial(_nan_where, nan, lambda length: 0 < length < 52),
    )


def cache_faults(subject: Decoding) -> Iterator[Hypothesis]:
    yield from _nan_faults(subject)
    yield from _length_faults(subject)
    for name, sides in _SIDES.items():
        for kind, words, change in _decoding_faults(subject):
            yield Hypothesis(
                kind, f"the {words.replace(' ', f' of {name} ', 1)}", partial(_decoded, sides, change)
            )
    if subject.quantised:
        yield from _scale_place_faults(subject)
    yield from _page_faults(subject)
