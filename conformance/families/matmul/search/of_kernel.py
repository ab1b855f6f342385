"""The recipes that a function follows: narrowed with probes, and confirmed on random input."""

from dataclasses import replace

import numpy as np

from zeroulp.conformance.dumps.capture import Capture
from zeroulp.conformance.families.matmul.search.kernels import Kernel, UnevenError
from zeroulp.conformance.families.matmul.search.probes import Probes
from zeroulp.conformance.families.matmul.search.recipes import check_length
from zeroulp.conformance.families.matmul.search.spaces import product_spaces
from zeroulp.conformance.identify.fits import Fits
from zeroulp.conformance.identify.search import search
from zeroulp.conformance.identify.space import Params, SearchSpace, joined, respelled
from zeroulp.conformance.inputs import Draws
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import F32, Format, get_format
from zeroulp.simulator.models.registry import MODELS
from zeroulp.simulator.oracles import Oracle

_DISTINCT_ROWS, _DISTINCT_COLUMNS = 128, 256
_MOST_ROUNDS, _PATIENCE = 16, 4
_TIE = "No probe told them apart through this function's output."
_UNEVEN = (
    "Equal rows and columns gave different bits in different places of one output. "
    "The function cuts K differently from tile to tile (stream-K), adds with atomics, or has a fault."
)


@in_default_mode
def identify_kernel(kernel: Kernel, a: Format, b: Format, pins: Params, oracle: Oracle) -> Fits:
    m, n, k = kernel.shape
    check_length(k, pins)
    probes = Probes(k, a, b, kernel.scaling, Draws("identify"))
    random = probes.random(min(m, _DISTINCT_ROWS), min(n, _DISTINCT_COLUMNS))
    try:
        spaces = _spaces(kernel.run(random), pins, oracle)
        notes = _narrow(spaces, kernel, probes, oracle)
    except UnevenError:
        return Fits(notes=[_UNEVEN])
    fits = search(spaces, oracle)
    fits.notes += notes
    if not fits:
        fits.notes.append(
            f"Check that the function takes b as [{', '.join(kernel.b_layout.upper())}] (b_layout)."
        )
    return fits


def _spaces(capture: Capture, pins: Params, oracle: Oracle) -> list[SearchSpace]:
    """Of every model of the family that takes these tensors, and has the pinned parameters."""
    spaces, refusals = [], []
    for model in MODELS.values():
        if model.family != capture.problem.model.family or not pins.keys() <= model.parameters.keys():
            continue
        try:
            own = respelled(capture, (model.name, {}))
            model.require_inputs(own.problem.inputs)
            if own.problem.inputs.keys() <= model.inputs.keys():
                spaces += product_spaces(own, pins, oracle, any_input=True)
        except InputError as error:
            refusals.append(error)
    if not spaces:
        raise refusals[0]
    return [replace(space, tie_advice=_TIE) for space in joined(spaces)]


def _narrow(spaces: list[SearchSpace], kernel: Kernel, probes: Probes, oracle: Oracle) -> list[str]:
    """Leaves the spaces with the recipes that give every probe's bits, and returns notes."""

    def survivors(capture: Capture) -> list[SearchSpace]:
        everywhere = np.ones(capture.outputs["out"].shape, bool)
        return [space.screened(capture, everywhere) for space in spaces]

    def count() -> int:
        return len({recipe for space in spaces for recipe in space.recipes})

    out, notes = get_format(spaces[0].capture.outputs["out"].dtype), []
    ties = probes.ties(out, oracle) if kernel.scaling and out != F32 else ()
    for tensors in (probes.cancelling(), probes.last_product(out), *ties):
        spaces[:] = survivors(kernel.run(tensors))
    for name, tensors in probes.edges() if count() else ():
        left = survivors(kernel.run(tensors))
        if any(space.recipes for space in left):
            spaces[:] = left
        else:
            notes.append(f"On {name}, the function gives other bits than these.")
    counts = [count()]
    while counts[-1] and len(counts) < _MOST_ROUNDS:
        spaces[:] = survivors(kernel.run(probes.cancelling()))
        counts.append(count())
        if counts[-1] == 1 or counts.count(counts[-1]) > _PATIENCE:
            break
    return notes
