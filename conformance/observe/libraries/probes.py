"""A library's choices for a call, found from other inputs of the same shapes."""

from typing import Any

import numpy as np

from zeroulp.conformance.observe.host import to_numpy
from zeroulp.conformance.observe.libraries.calls import LibraryCall
from zeroulp.conformance.observe.libraries.launches import OnGpu
from zeroulp.conformance.samples import evenly_spaced
from zeroulp.simulator.formats import bits
from zeroulp.simulator.models.model import Model, Problem
from zeroulp.simulator.oracles import get_oracle

_SMALL, _LARGE = 2.0**-6, 2.0**8  # every format holds them, and no float32 sum holds both their squares
_ROWS, _COLUMNS, _FIRST_LOOK = 8, 64, 4


def probe_recipe(call: LibraryCall, x: OnGpu, model: Model, recipes: list[dict[str, Any]]) -> dict[str, Any]:
    """The first that gives the library's bits where products cancel in pairs, and only rounding is left."""
    import torch

    a, b = x["a"], x["b"]
    draws, k = torch.Generator(a.device).manual_seed(0), a.shape[-1]
    probe = {name: torch.empty_like(tensor).normal_(generator=draws) for name, tensor in x.items()}
    first, second, odd = torch.randperm(k, generator=draws, device=a.device).tensor_split(
        [k // 2, k // 2 * 2]
    )
    probe["a"][..., second], probe["b"][..., second] = -probe["a"][..., first], probe["b"][..., first]
    probe["a"][..., odd] *= _SMALL**2
    if "bias" in probe:
        probe["bias"] *= _SMALL**2
    out = call.launch(probe)
    rows, cols = evenly_spaced(a.shape[-2], _ROWS).tolist(), evenly_spaced(b.shape[-2], _COLUMNS).tolist()
    batch = (0,) * (out.ndim - 2)
    got = bits(to_numpy("out", out[batch][rows][:, cols]))
    inputs = {
        name: to_numpy(name, (tensor if name == "bias" else tensor[batch])[rows if name == "a" else cols])
        for name, tensor in probe.items()
    }

    def fits(recipe: dict[str, Any], part: slice) -> bool:
        problem = Problem(model, inputs, {**call.params, **recipe})
        return np.array_equal(bits(problem.predict(get_oracle(), part, part)["out"]), got[part, part])

    return next((x for x in recipes if fits(x, slice(_FIRST_LOOK)) and fits(x, slice(None))), {})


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
    probe = {name: torch.full_like(x[name], name != "bias") for name in x.keys() - {"a", "b"}}
    probe["a"] = row.repeat(m, 1).to(a.dtype)
    for places in torch.arange(0, k, unit, device=a.device)[1:-1].split(n):
        weights, columns = row.new_zeros((n, k)), torch.arange(len(places), device=a.device)
        for offset, value in ((-1, _SMALL), (0, _LARGE), (unit, -_LARGE)):
            weights[columns, places + offset] = value
        kept = call.launch(probe | {"b": weights.to(b.dtype)})[0, : len(places)].float() != 0
        if kept.any():
            return int(places[kept][0])
    return None
