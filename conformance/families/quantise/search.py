"""The recipes of `quantize` that `identify` tries: the presets, and then the plain choices."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from zeroulp.conformance.dumps.capture import Capture, typed_outputs
from zeroulp.conformance.families.quantise.variants import FLOORS
from zeroulp.conformance.identify.search import search
from zeroulp.conformance.identify.space import Params, SearchSpace, Spelling, grid
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import Array, bits, type_name
from zeroulp.simulator.matrices import ceil_div
from zeroulp.simulator.models.quantise.recipes import RECIPES
from zeroulp.simulator.models.quantise.steps import Quantiser
from zeroulp.simulator.oracles import Oracle

_Block = tuple[int, int]
_COST = 200.0  # of an element, as `SearchSpace.cost` counts
_HEIGHTS, _WIDTHS = (1, 0, 128, 64, 32, 16), (0, 128, 32, 16, 64, 256, 512)


def readings(tensors: Mapping[str, Array], known: Params) -> Iterator[Params]:
    """Bytes may be the codes of scales in either format."""
    scales = tensors.get("out_scale")
    if "scale_dtype" in known or scales is None:
        yield {}
    elif scales.dtype.kind in "iu" and scales.itemsize == 1:
        yield from ({"scale_dtype": name} for name in ("e8m0", "e4m3"))
    else:
        yield {"scale_dtype": type_name(scales)} if type_name(scales) in ("e8m0", "e4m3") else {}


def _presets(capture: Capture, pins: Params, block: _Block) -> Iterator[Params]:
    """Those that are made for these blocks come first."""
    scale_dtype = capture.problem.params.get("scale_dtype")
    for name, recipe in sorted(RECIPES.items(), key=lambda entry: entry[1].block != block):
        is_its_kind = [side == 0 for side in recipe.block] == [side == 0 for side in block]
        if pins.get("recipe", name) == name and scale_dtype in (None, recipe.scale_dtype) and is_its_kind:
            yield {
                "recipe": name,
                "block": None if recipe.block == block else block,
                "scale_dtype": None,
                **pins,
            }


def _choices(capture: Capture, pins: Params, block: _Block) -> Iterator[Params]:
    problem, defaults = capture.problem, vars(Quantiser())
    axes: dict[str, Any] = {name: y for name, y in problem.model.searched.items() if name != "recipe"}
    x = problem.inputs["x"]
    with np.errstate(invalid="ignore"):
        least = Quantiser(block).extremes(x.reshape(-1, x.shape[-1]).astype(np.float32)).min()
    axes["floor"] = [floor for floor in FLOORS if not floor or least < floor]
    for choices in grid(axes, pins):
        yield {name: y for name, y in {"block": block, **choices}.items() if y != defaults[name]} | {**pins}


def _blocks(capture: Capture, pins: Params) -> Iterator[_Block]:
    """Those that give as many scales as the dump has, each way of cutting x once."""
    x, scales = capture.problem.inputs["x"], capture.outputs.get("out_scale")
    if block := pins.get("block") or capture.problem.params.get("block"):
        yield block
        return
    for height, width in product(_HEIGHTS, _WIDTHS) if x.ndim else ():
        if scales is None and (height, width) not in {recipe.block for recipe in RECIPES.values()}:
            continue
        blocks = ceil_div(x.size // x.shape[-1], height or x.size) * ceil_div(x.shape[-1], width or x.size)
        if (height or not width) and (scales is None or blocks <= scales.size):
            yield height, width


def _screen(oracle: Oracle, recipes: Sequence[Any], capture: Capture, wrong: Array) -> list[Any]:
    """On the blocks of the first wrong row."""
    x, got = (y.reshape(-1, y.shape[-1]) for y in (capture.problem.inputs["x"], capture.outputs["out"]))
    row, kept = int(wrong.reshape(x.shape).any(axis=1).argmax()), []
    for steps in recipes:
        height = steps.sides(x.shape)[0]
        rows = slice(row - row % height, row - row % height + height)
        if np.array_equal(bits(steps.run(x[rows], oracle).out), bits(got[rows])):
            kept.append(steps)
    return kept


def _space(capture: Capture, pins: Params, options: Iterable[Params], oracle: Oracle) -> SearchSpace:
    """Of the options that give outputs of the dump's form. The scales stay as stored, since those differ."""
    model, refusal, out = capture.problem.model, InputError("out_scale fits no usual block; set block"), None
    spellings: dict[Any, list[Spelling]] = {}
    for params in options:
        problem = capture.problem.with_params(**params)
        try:
            out = typed_outputs(replace(capture, problem=problem), problem.outline(oracle))["out"]
        except InputError as error:
            refusal = error
        else:
            spellings.setdefault(problem.plan.steps, []).append((model.name, params))
    if out is None:
        raise refusal
    typed, cost = replace(capture, outputs={**capture.outputs, "out": out}), _COST * out.size
    searched = [name for name in ("block", *model.searched, "floor") if name not in pins]
    return SearchSpace(
        typed,
        [*spellings],
        spellings.__getitem__,
        [model.name],
        searched,
        partial(_screen, oracle),
        lambda _: cost,
    )


def search_spaces(capture: Capture, pins: Params, oracle: Oracle) -> list[SearchSpace]:
    """The plain choices would tie with a preset in dozens, so they are searched only if none fits."""
    blocks = list(_blocks(capture, pins))
    options = [params for block in blocks for params in _presets(capture, pins, block)]
    if "recipe" not in pins:
        with suppress(InputError):
            if search([presets := _space(capture, pins, options, oracle)], oracle):
                return [presets]
        options += [params for block in blocks for params in _choices(capture, pins, block)]
    return [_space(capture, pins, options, oracle)]
