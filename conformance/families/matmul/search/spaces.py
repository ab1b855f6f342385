"""The recipes of `gemm` and its presets: tensor core, cut of K, order of scales, fusion and flushing."""

from collections.abc import Collection, Sequence
from itertools import product
from typing import Any

import numpy as np

from zeroulp.conformance.diagnosis.replay import Window
from zeroulp.conformance.dumps.capture_files import Capture
from zeroulp.conformance.families.matmul.search.chains import added, agree, walk, window_on
from zeroulp.conformance.families.matmul.search.cores import cores_for, describe, proof_cost
from zeroulp.conformance.families.matmul.search.presets import presets
from zeroulp.conformance.families.matmul.search.recipes import (
    Recipe,
    Switches,
    cuts,
    idle_switches,
    recipe_of,
)
from zeroulp.conformance.identify.space import (
    Family,
    Params,
    Spelling,
    checked_with,
    choices,
    complexity,
    grid,
    respelled,
)
from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.models.matmul.gemm import BY_BLOCK, Scaling, finish, scaled_factors, scales_for
from zeroulp.simulator.models.matrices import SCALE_BLOCK, as_float32, ceil_div, product_shape
from zeroulp.simulator.models.registry import MODELS
from zeroulp.simulator.oracles import Oracle


def gemm_family(
    capture: Capture, pins: Params, models: Collection[str], oracle: Oracle, *, any_input: bool = False
) -> Family:
    """Spelled with those of `gemm` and its presets that are among `models`.

    Switches that cannot change this capture's bits keep their defaults, unless `any_input` may follow.
    """
    capture = respelled(capture, ("gemm", {}))
    inputs, (scaling, _, _) = capture.problem.inputs, _scales_of(capture)
    a, b, blocks, bare = inputs["a"], inputs["b"], scaling in BY_BLOCK, len(inputs) == 2
    (m, n, k), cores = product_shape(a, b), cores_for("gemm", a, b, pins)
    capture = checked_with(capture, (names[0] for names in cores.values()), oracle)
    at_the_end = scaling is not None and not blocks
    relevant = {
        "scale_order": scaling is not None,
        "fused": blocks,
        "fused_bias": at_the_end and "bias" in inputs,
        "plus_zero": at_the_end,
        "ftz": not bare or type_name(a) in ("bf16", "f32"),
    }
    idle = set() if any_input else idle_switches(inputs, capture.outputs["out"]) - pins.keys()
    no_underflow = any_input or "ftz" in idle
    varied = [name for name in relevant if relevant[name] and name not in idle]
    options = grid({name: choices("gemm", name)[: None if name in varied else 1] for name in relevant}, pins)

    own: dict[Recipe, list[tuple[int | None, int | None]]] = {}
    for core, switches in product(cores, [Switches(**params) for params in options]):
        for cut in cuts(k, core.products, blocks, pins):
            recipe = recipe_of(core, k, cut, switches, blocks, bare)
            if recipe.chain == k and not switches.fused and "fused" not in pins and no_underflow:
                continue  # a lone chain is added to zero, where fusion changes only the sign of an underflow
            known = own.setdefault(recipe, [])
            # Splits of one chain each are promotion by another name. Other spellings add idle parameters.
            if not known or (cut[1] and known == [(cut[1], None)] and not cut[0]):
                known.insert(0 if a.itemsize > 1 else len(known), cut)

    others: dict[Recipe, list[Spelling]] = {}
    core, (first, *_) = next(iter(cores.items()))  # presets were measured on the default, if it is not pinned
    for model, params, as_gemm in presets(core, k, scaling, pins):
        if model in models and inputs.keys() <= MODELS[model].inputs.keys():
            switches = Switches(**{name: as_gemm[name] for name in varied if name in as_gemm})
            cut = as_gemm.get("promote_every"), as_gemm.get("split_length")
            spellings = others.setdefault(recipe_of(core, k, cut, switches, blocks, bare), [])
            if all(model != name for name, _ in spellings):
                spellings.append((model, {**params, "arch": first["arch"]}))

    def spell(recipe: Recipe) -> list[Spelling]:
        general = product(cores[recipe.core], own.get(recipe, ()) if "gemm" in models else ())
        switches = recipe.switches._asdict()
        return [
            *(("gemm", {**x, "promote_every": p, "split_length": s, **switches}) for x, (p, s) in general),
            *others.get(recipe, ()),
        ]

    ranks: dict[object, int] = {core: complexity(("gemm", names[0])) for core, names in cores.items()}
    ranks |= {Switches(**params): complexity(("gemm", params)) for params in options}
    recipes = list(others)
    if "gemm" in models:
        recipes = sorted(own, key=lambda x: ranks[x.core] + ranks[x.switches] + (x.chain < k) + (x.split < k))
    if not recipes:
        raise InputError(f"{' and '.join(models)} cannot take these tensors with these parameters")
    lengths = [name for name in ("promote_every", "split_length") if name not in pins]
    searched = [
        describe(cores),
        *(f"every {name}" for name in lengths),
        *(x for x in varied if x not in pins),
    ]
    unseen = [name for name in relevant if relevant[name] and name in idle and name != "plus_zero"]
    return Family(
        capture,
        recipes,
        spell,
        f"gemm and its presets: {'; '.join(searched)}" if "gemm" in models else " and ".join(models),
        lambda recipes, capture, wrong: _screen(recipes, capture, window_on(wrong, len(recipes)), oracle),
        lambda x: proof_cost(x.core, m, n, k, ceil_div(k, x.split) * ceil_div(x.split, x.chain)),
        [f"These inputs cannot show {', '.join(unseen)}: every value gives the same bits."] if unseen else [],
    )


def _scales_of(capture: Capture) -> tuple[Scaling | None, Array, Array]:
    inputs, asked = capture.problem.inputs, capture.problem.params.get("scaling")
    return scales_for(
        inputs.get("scale_a"), inputs.get("scale_b"), *product_shape(inputs["a"], inputs["b"]), asked
    )


def _screen(recipes: Sequence[Recipe], capture: Capture, window: Window, form: Oracle) -> list[Recipe]:
    inputs, (scaling, u, v) = capture.problem.inputs, _scales_of(capture)
    a, b, u, v = inputs["a"][window.rows], inputs["b"][window.cols], u[window.rows], v[window.cols]
    bias = as_float32("bias", inputs["bias"]).ravel()[window.cols] if "bias" in inputs else None
    blocks, kept = scaling in BY_BLOCK, set[Recipe]()
    groups: dict[tuple[TensorCore, Switches], list[Recipe]] = {}
    for recipe in recipes:  # those that differ only in the epilogue share their sums
        shared = recipe.switches if blocks else Switches(ftz=recipe.switches.ftz)
        groups.setdefault((recipe.core, shared), []).append(recipe)
    for (core, shared), group in groups.items():
        lengths, which = np.unique([(x.chain, x.split) for x in group], axis=0, return_inverse=True)
        sums = _sums(a, b, (u, v) if blocks else None, core, lengths, shared, form)
        for x in {recipe.switches for recipe in group}:
            alike = np.flatnonzero([recipe.switches == x for recipe in group])
            total = sums[which[alike]]
            factors = (
                scaled_factors(total, u, v.T, x.scale_order, x.ftz, form) if scaling and not blocks else None
            )
            values = finish(total, factors, bias, x.fused_bias, x.plus_zero, x.ftz, form)
            kept.update(group[i] for i in alike[agree(values, capture.outputs["out"], window)])
    return [recipe for recipe in recipes if recipe in kept]


def _sums(
    a: Array,
    b: Array,
    block_scales: tuple[Array, Array] | None,
    core: TensorCore,
    lengths: Array,
    switches: Switches,
    form: Oracle,
) -> Array:
    """What `gemm` holds before its epilogue, for each pair of lengths of a chain and of a split."""
    (chain, split), ftz = lengths.T, switches.ftz

    def next_break(ways: Array, place: int) -> Any:
        return place + np.minimum(chain[ways], split[ways] - place % split[ways])

    def promoted(total: Array, chains: Array, block: int) -> Array:
        if not block_scales:
            return added(total, chains, ftz, form)
        u, v = block_scales
        x, y = scaled_factors(chains, u[:, block, None], v[:, block], switches.scale_order, ftz, form)
        return (
            form.fma(x, y, total, ftz=ftz)
            if switches.fused
            else added(form.mul(x, y, ftz=ftz), total, ftz, form)
        )

    zero = np.float32(0.0 if block_scales else -0.0)  # adding to -0 changes nothing
    parts = np.full((len(lengths), len(a), len(b)), zero)
    totals = np.full_like(parts, -0.0)
    for ways, place, chains in walk(a, b, core, len(lengths), next_break, form):
        parts[ways] = promoted(parts[ways], chains, (place - 1) // SCALE_BLOCK)
        if len(ended := ways[(place % split[ways] == 0) | (place == a.shape[1])]):
            totals[ended], parts[ended] = added(totals[ended], parts[ended], ftz, form), zero
    return totals
