"""The recipes that a function follows: narrowed with probes, and confirmed on random input."""

import numpy as np

from zeroulp.conformance.dumps.capture_files import Capture
from zeroulp.conformance.families.matmul.search.kernels import Kernel, UnevenError
from zeroulp.conformance.families.matmul.search.presets import PRESETS
from zeroulp.conformance.families.matmul.search.probes import Probes
from zeroulp.conformance.families.matmul.search.recipes import check_length
from zeroulp.conformance.families.matmul.search.spaces import gemm_family
from zeroulp.conformance.families.matmul.search.tiled import LMDEPLOY, lmdeploy_family
from zeroulp.conformance.identify.fits import Fits
from zeroulp.conformance.identify.search import search
from zeroulp.conformance.identify.space import Family, Params, respelled
from zeroulp.conformance.inputs import Draws
from zeroulp.simulator.float_mode import in_default_mode
from zeroulp.simulator.formats import F32, Format, get_format
from zeroulp.simulator.models.registry import MODELS
from zeroulp.simulator.oracles import Oracle

_DISTINCT_ROWS, _DISTINCT_COLUMNS = 128, 256
_MOST_ROUNDS, _PATIENCE = 16, 4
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
        families = _families(kernel.run(random), pins, oracle)
        notes = _narrow(families, kernel, probes, oracle)
    except UnevenError:
        return Fits(notes=[_UNEVEN])
    fits = search(families, oracle)
    fits.notes += notes
    if not fits:
        fits.notes.append(
            f"Check that the function takes b as [{', '.join(kernel.b_layout.upper())}] (b_layout)."
        )
    elif fits.recipes > 1:
        fits.notes.append("No probe told them apart through this function's output.")
    return fits


def _families(capture: Capture, pins: Params, oracle: Oracle) -> list[Family]:
    models = [name for name in ("gemm", *PRESETS, LMDEPLOY) if pins.keys() <= MODELS[name].parameters.keys()]
    families = (
        [gemm_family(capture, pins, models, oracle, any_input=True)] if set(models) - {LMDEPLOY} else []
    )
    inputs, out = capture.problem.inputs, capture.outputs["out"]
    if LMDEPLOY in models and len(inputs) == 2 and inputs["a"].itemsize == 2 and out.itemsize > 1:
        families.append(lmdeploy_family(respelled(capture, (LMDEPLOY, {})), pins, oracle, any_input=True))
    return families


def _narrow(families: list[Family], kernel: Kernel, probes: Probes, oracle: Oracle) -> list[str]:
    """Leaves the families with the recipes that give every probe's bits, and returns notes."""

    def survivors(capture: Capture) -> list[Family]:
        everywhere = np.ones(capture.outputs["out"].shape, bool)
        return [family.screened(capture, everywhere) for family in families]

    def count() -> int:
        return len({recipe for family in families for recipe in family.recipes})

    out, notes = get_format(families[0].capture.outputs["out"].dtype), []
    ties = probes.ties(out, oracle) if kernel.scaling and out != F32 else ()
    for tensors in (probes.cancelling(), probes.last_product(out), *ties):
        families[:] = survivors(kernel.run(tensors))
    for name, tensors in probes.edges() if count() else ():
        left = survivors(kernel.run(tensors))
        if any(family.recipes for family in left):
            families[:] = left
        else:
            notes.append(f"On {name}, the function gives other bits than these.")
    counts = [count()]
    while counts[-1] and len(counts) < _MOST_ROUNDS:
        families[:] = survivors(kernel.run(probes.cancelling()))
        counts.append(count())
        if counts[-1] == 1 or counts.count(counts[-1]) > _PATIENCE:
            break
    return notes
