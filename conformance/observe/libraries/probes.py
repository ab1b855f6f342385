"""A library's choices for a call, found from other inputs of the same shapes."""

from typing import Any

from zeroulp.conformance.observe.host import to_numpy
from zeroulp.conformance.observe.libraries.calls import LibraryCall
from zeroulp.conformance.observe.libraries.launches import OnGpu
from zeroulp.conformance.samples import evenly_spaced
from zeroulp.simulator.formats import Array, bits
from zeroulp.simulator.models.model import Model, Problem
from zeroulp.simulator.oracles import get_oracle

_SMALL, _LARGE = 2.0**-6, 2.0**8  # every format holds them, and no float32 sum holds both their squares
_ROWS, _COLUMNS, _FIRST_LOOK = 8, 64, 4


def probe_recipe(call: LibraryCall, x: OnGpu, model: Model, recipes: list[dict[str, Any]]) -> dict[str, Any]:
    """The first that gives the library's bits on inputs whose large products cancel."""
    import torch

    draws = torch.Generator(x["a"].device).manual_seed(0)
    samples = []
    for arrange in (_cancel_far_apart, _cancel_side_by_side):
        probe = {name: torch.empty_like(tensor).normal_(generator=draws) for name, tensor in x.items()}
        arrange(
            probe["a"], probe["b"], torch.randperm(x["a"].shape[-1], generator=draws, device=draws.device)
        )
        if "bias" in probe:
            probe["bias"] *= _SMALL**2
        samples.append(_sample(probe, call.launch(probe)))

    def fits(recipe: dict[str, Any], part: slice) -> bool:
        problems = ((Problem(model, inputs, {**call.params, **recipe}), got) for inputs, got in samples)
        return all(
            (bits(x.predict(get_oracle(), part, part)["out"]) == got[part, part]).all() for x, got in problems
        )

    return next((x for x in recipes if fits(x, slice(_FIRST_LOOK)) and fits(x, slice(None))), {})


def _cancel_far_apart(a: Any, b: Any, order: Any) -> None:
    """What is left shows where K is cut, and how the parts are added."""
    first, second, odd = order.tensor_split([len(order) // 2, len(order) // 2 * 2])
    a[..., second], b[..., second] = -a[..., first], b[..., first]
    a[..., odd] *= _SMALL**2


def _cancel_side_by_side(a: Any, b: Any, order: Any) -> None:
    """Each pair cuts the small products of its step. That shows even where splits are rounded to 16 bits."""
    places = order[(order % 8 == 0) & (order + 1 < len(order))][::4]
    a *= _SMALL
    b *= _SMALL
    a[..., places], a[..., places + 1], b[..., places], b[..., places + 1] = 64, -64, 64, 64


def _sample(x: OnGpu, out: Any) -> tuple[dict[str, Array], Array]:
    """The inputs and the bits of some rows and columns of the first batch."""
    rows, cols = evenly_spaced(out.shape[-2], _ROWS).tolist(), evenly_spaced(out.shape[-1], _COLUMNS).tolist()
    batch = (0,) * (out.ndim - 2)
    inputs = {
        name: to_numpy(name, (tensor if name == "bias" else tensor[batch])[rows if name == "a" else cols])
        for name, tensor in x.items()
    }
    return inputs, bits(to_numpy("out", out[batch][rows][:, cols]))


def probe_split_length(call: LibraryCall, x: OnGpu) -> int | None:
    """Where the first split of K ends.

    Each column asks about one place: it has a small product just before it, and after it two large ones that
    cancel. The small one survives only if the large ones are summed apart from it.
    """
    import torch

    a, b = x["a"], x["b"]
    (m, k), n, unit = a.shape, len(b), 128 // a.element_size()
    row = torch.zeros(k, dtype=torch.float16, device=a.device)
    row[unit - 1 :: unit], row[::unit] = _SMALL, _LARGE
    probe = {
        name: torch.full_like(x[name], 0 if name == "bias" else 1 / _SMALL) for name in x.keys() - {"a", "b"}
    }
    probe["a"] = row.repeat(m, 1).to(a.dtype)
    for places in torch.arange(0, k, unit, device=a.device)[1:-1].split(n):
        weights, columns = row.new_zeros((n, k)), torch.arange(len(places), device=a.device)
        for offset, value in ((-1, _SMALL), (0, _LARGE), (unit, -_LARGE)):
            weights[columns, places + offset] = value
        kept = call.launch(probe | {"b": weights.to(b.dtype)})[0, : len(places)].float() != 0
        if kept.any():
            return int(places[kept][0])
    return None
