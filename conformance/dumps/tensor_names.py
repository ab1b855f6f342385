"""Which of a file's tensors is which of a model's."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping

from zeroulp.simulator.errors import InputError

_USUAL = {
    "a": "input inputs x activation activations act hidden_states lhs mat1 mat_a a_q x_q qinput a_fp8 x_fp8",
    "b": "weight weights w rhs mat2 mat_b b_q w_q qweight b_fp8 w_fp8 weight_packed blocks",
    "scale_a": "a_scale a_scales scales_a input_scale input_scales x_scale x_scales act_scale "
    "activation_scale scale_x sa sfa as a_s x_s",
    "scale_b": "b_scale b_scales scales_b weight_scale_inv weight_scale weight_scales w_scale w_scales "
    "scale_w sb sfb bs b_s w_s scales",
    "zero_b": "zeros qzeros b_zero b_zeros zeros_b zero_point weight_zero_point",
    "g_idx": "weight_g_idx",
    "tensor_scale": "global_scale per_tensor_scale weight_scale_2 weight_global_scale input_global_scale",
    "random": "rbits random_bits",
    "x": "input inputs",
    "q": "query queries",
    "k": "key keys k_cache key_cache",
    "v": "value values v_cache value_cache",
    "k_scale": "k_scales key_scale",
    "v_scale": "v_scales value_scale",
    "k_zero": "k_zeros key_zero",
    "v_zero": "v_zeros value_zero",
    "lengths": "seq_lens seqlens seq_lengths kv_lens context_lens cache_seqlens",
    "offsets": "offs expert_offsets group_offsets",
    "out": "output outputs attn_output result got actual y o d c",
    "out_scale": "output_scale scale scales",
    "out_zero": "output_zero zero zeros",
    "out_lse": "lse softmax_lse logsumexp",
}
REFERENCES = frozenset(("ref", "reference", "expected", "right", "golden"))
"""The words that mark what an output should have been."""
_SEPARATOR = re.compile(r"[./:]")


def last_part(name: str) -> str:
    return _SEPARATOR.split(name)[-1].lower()


def words_of(name: str) -> set[str]:
    return {*re.findall(r"[^\W_]+", name.lower())}


def could_name(ours: Iterable[str]) -> set[str]:
    """The last parts of all the names that could stand for one of these."""
    return {name for own in ours for name in (own.lower(), *_USUAL.get(own, "").split())}


def match_names(
    ours: Collection[str], theirs: Collection[str], mapped: Mapping[str, str], *, strict: bool = True
) -> dict[str, str]:
    """Their name for each of ours that they have. `mapped` is what the user said.

    Unless it is `strict`, a mapping for another model is passed over, and of several names the first wins.
    """
    found = {}
    for own, name in mapped.items():
        if own not in ours and name in ours:  # the other way round can mean nothing else
            own, name = name, own
        if own in ours:
            found[own] = _look_up(own, name, theirs)
        elif strict:
            raise InputError(f"--map {own:.60}={name:.60} must begin with one of {', '.join(ours)}")
    # The siblings of a mapped tensor come first: a checkpoint has a weight_scale_inv for every layer.
    homes = {home_of(name) for name in found.values()} - {""}
    found |= {own: own for own in ours if own in theirs and own not in (*found, *found.values())}
    by_last_part: dict[str, list[str]] = {}
    for name in theirs:
        by_last_part.setdefault(last_part(name), []).append(name)
    reserved = {own.lower() for own in ours}
    for own in ours:
        if own in found:
            continue
        ranked: dict[tuple[bool, ...], list[str]] = {}
        for part in sorted({own.lower()} | (could_name([own]) - reserved)):
            for name in by_last_part.get(part, ()):
                if name not in found.values() and not _of_another_layer(name, found.get("b"), theirs):
                    rank = (
                        home_of(name) not in homes,
                        part != own.lower(),
                        bool(home_of(name)),
                        len(part) == 1,
                    )
                    ranked.setdefault((bool(words_of(name) & REFERENCES), *rank), []).append(name)
        if ranked:
            found[own] = _only(own, ranked[min(ranked)][: None if strict else 1])
    return found


def home_of(name: str) -> str:
    """All of a name but its last part."""
    return name[: len(name) - len(_SEPARATOR.split(name)[-1])]


def _of_another_layer(name: str, b: str | None, theirs: Collection[str]) -> bool:
    """Whether it lies beside a namesake of b, as another layer's bias does."""
    home = home_of(name)
    return bool(b and home and home != home_of(b) and home + b.removeprefix(home_of(b)) in theirs)


def _look_up(own: str, name: str, theirs: Collection[str]) -> str:
    if name in theirs:
        return name
    ending = re.compile(rf"(.*[./:])?{re.escape(name)}", re.IGNORECASE | re.DOTALL)
    if names := [*filter(ending.fullmatch, theirs)]:
        return _only(own, names)
    close = difflib.get_close_matches(name, list(theirs)[:5000], 1, 0.7)
    advice = f"did you mean {close[0]}?" if close else f"it has {listed(theirs)}"
    raise InputError(f"--map names {name!r:.100}, but there is no such tensor; {advice}")


def _only(own: str, names: list[str]) -> str:
    if len(names) > 1:
        raise InputError(
            f"{own} could be any of {listed(names)}; choose one, as with --map {own}={names[0]:.100}"
        )
    return names[0]


def listed(names: Collection[str]) -> str:
    first = ", ".join(f"{name:.100}" for name in list(names)[:8]) or "none"
    return first + (f" and {len(names) - 8} more" if len(names) > 8 else "")
