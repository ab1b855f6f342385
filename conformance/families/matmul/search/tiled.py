"""The recipes of `lmdeploy.gemm`: tensor core, tile, K groups and splits."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from zeroulp.conformance.diagnosis.replay import Window
from zeroulp.conformance.dumps.capture_files import Capture
from zeroulp.conformance.families.matmul.search.chains import added, agree, walk, window_on
from zeroulp.conformance.families.matmul.search.cores import cores_for, describe, proof_cost
from zeroulp.conformance.families.matmul.search.recipes import Switches, may_flush, recipe_of
from zeroulp.conformance.identify.space import Family, Params, checked_with, complexity, grid, respelled
from zeroulp.simulator.architectures import TensorCore
from zeroulp.simulator.formats import Array, type_name
from zeroulp.simulator.models.matmul.lmdeploy_epilogue import Epilogue
from zeroulp.simulator.models.matrices import ceil_div
from zeroulp.simulator.oracles import Oracle

LMDEPLOY = "lmdeploy.gemm"
_TILES, _GROUPS, _MOST_SPLITS = (64, 32, 128), (1, 2, 4), 128


class _Cut(NamedTuple):
    core: TensorCore
    tile_k: int
    k_groups: int
    splits: int


def lmdeploy_family(capture: Capture, pins: Params, oracle: Oracle, *, any_input: bool = False) -> Family:
    inputs = capture.problem.inputs
    a, b, k = inputs["a"], inputs["b"], inputs["a"].shape[-1]
    cores = cores_for(LMDEPLOY, a, b, pins)
    gated = pins.get("gated_silu", capture.outputs["out"].shape[-1:] != b.shape[-2:-1])
    capture = respelled(capture, (LMDEPLOY, {"gated_silu": gated}))
    capture = checked_with(capture, (names[0] for names in cores.values()), oracle)
    flushes = Switches(ftz=type_name(a) == "bf16" and (any_input or may_flush({"a": a, "b": b})))
    ways: dict[Hashable, _Cut] = {}
    for core in cores:
        for tiling in grid({"k_groups": _GROUPS, "tile_k": _TILES}, pins):
            tile, groups = tiling["tile_k"], tiling["k_groups"]
            counts = range(1, min(ceil_div(k, tile), _MOST_SPLITS) + 1) if tile % (16 * groups) == 0 else ()
            for splits in [pins["splits"]] if counts and "splits" in pins else counts:
                cut = _Cut(core, tile, groups, min(splits, ceil_div(k, tile)))
                ways.setdefault(_arithmetic(cut, k, flushes), cut)

    def spell(recipe: Hashable) -> Any:
        core, *values = ways[recipe]
        params = dict(zip(_Cut._fields[1:], values, strict=True))
        return [(LMDEPLOY, {**names, **params}) for names in cores[core]]

    def screen(recipes: Sequence[Hashable], capture: Capture, wrong: Array) -> list[Hashable]:
        kept = _screen([ways[recipe] for recipe in recipes], capture, wrong, oracle)
        return [recipe for recipe in recipes if ways[recipe] in kept]

    def cost(recipe: Hashable) -> float:
        cut = ways[recipe]
        return proof_cost(
            cut.core, len(capture.outputs["out"]), b.shape[-2], k, 2 * cut.splits * cut.k_groups
        )

    axes = {"tile_k": "tile_k 32, 64, 128", "k_groups": "k_groups 1, 2, 4", "splits": "splits up to 128"}
    searched = [describe(cores), *(text for name, text in axes.items() if name not in pins)]
    recipes = sorted(ways, key=lambda recipe: complexity(spell(recipe)[0]))
    return Family(capture, recipes, spell, f"{LMDEPLOY}: {'; '.join(searched)}", screen, cost)


def _arithmetic(cut: _Cut, k: int, switches: Switches) -> Hashable:
    """The recipe of `gemm`, where there is one."""
    each, longer = divmod(ceil_div(k, cut.tile_k), cut.splits)
    ends = np.minimum(
        np.cumsum([each] * (cut.splits - longer) + [each + 1] * longer) * cut.tile_k, k
    ).tolist()
    if cut.k_groups > 1:
        depth = cut.tile_k // cut.k_groups
        if k > cut.tile_k or (k <= depth and switches.ftz):
            return cut
        ends = [*range(depth, k, depth), k]  # the groups of a lone tile are splits
    if ends == [*range(ends[0], k, ends[0]), k]:
        return recipe_of(cut.core, k, (None, ends[0]), switches, blocks=False, bare=True)
    return cut.core, tuple(ends)


def _screen(cuts: Sequence[_Cut], capture: Capture, wrong: Array, form: Oracle) -> set[_Cut]:
    inputs, params, out = capture.problem.inputs, capture.problem.params, capture.outputs["out"]
    a, b, first, last = inputs["a"], inputs["b"], 0, len(out)
    if "offsets" in inputs:  # one group is enough
        group = int(np.searchsorted(inputs["offsets"], wrong.sum(axis=1).argmax(), side="right")) - 1
        b, (first, last) = b[group], inputs["offsets"][group : group + 2].tolist()
    window = window_on(wrong[first:last], len(cuts))
    window = Window(window.rows + first, window.cols)
    stages = params.get("alpha", 1.0), params.get("beta", 0.0), params.get("gated_silu", False)
    epilogue = Epilogue.check(
        len(out), len(b), inputs.get("c"), inputs.get("scale_bias"), *stages, type_name(out)
    )
    j = epilogue.sources(window.cols)
    a, b = a[inputs["indices"][window.rows] if "indices" in inputs else window.rows], b[j]
    kept = set[_Cut]()
    for tiling in {cut._replace(splits=0) for cut in cuts}:
        alike = [cut for cut in cuts if cut._replace(splits=0) == tiling]
        sums = _sums(a, b, tiling, np.array([cut.splits for cut in alike]), form)
        values = epilogue.stages([sums.reshape(-1, len(j))], np.tile(window.rows, len(alike)), j, form)
        kept.update(alike[i] for i in np.flatnonzero(agree(values.reshape(*sums.shape[:2], -1), out, window)))
    return kept


def _sums(a: Array, b: Array, tiling: _Cut, splits: Array, form: Oracle) -> Array:
    """The sum over splits, for each count of them. A K group is a K of its own, with shorter tiles."""
    tiles, depth = ceil_div(a.shape[1], tiling.tile_k), tiling.tile_k // tiling.k_groups
    each, longer = np.divmod(tiles, splits)

    def of_group(x: Array, group: int) -> Array:
        padded = np.pad(x, ((0, 0), (0, -x.shape[1] % tiling.tile_k)))
        return padded.reshape(len(x), tiles, tiling.k_groups, depth)[:, :, group].reshape(len(x), -1)

    def next_break(ways: Array, place: int) -> Any:
        return place + depth * (each[ways] + (place // depth >= (splits - longer)[ways] * each[ways]))

    walks = [
        walk(of_group(a, group), of_group(b, group), tiling.core, len(splits), next_break, form)
        for group in range(tiling.k_groups)
    ]
    totals = np.zeros((len(splits), len(a), len(b)), np.float32)
    for (ways, _, partial), *others in zip(*walks, strict=True):
        for _, _, chains in others:
            partial = added(chains, partial, True, form)
        totals[ways] = np.where(
            splits[ways, None, None] > 1, added(totals[ways], partial, True, form), partial
        )
    return totals
