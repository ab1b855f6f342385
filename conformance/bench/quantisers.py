"""The MX and NVFP4 quantiser beside a device copy, both counting the bytes that they read and write."""

from functools import partial
from itertools import cycle

from zeroulp.conformance.bench import timing
from zeroulp.conformance.bench.inputs import halves
from zeroulp.conformance.bench.timing import Measurement
from zeroulp.conformance.observe.cases import Tensors
from zeroulp.conformance.suites.quantize_mx import USUAL, stored_outputs, with_tensor_scale
from zeroulp.device.arrays import upload
from zeroulp.device.kernels.quantize_mx import RECIPES, quantize_mx
from zeroulp.device.machine import find_gpu
from zeroulp.simulator.oracles import get_oracle

SIZE = 8192
_COPIES = 2  # of every array, which the launches take in turn, so that none finds its own in the cache


def _inputs() -> Tensors:
    return {"x": halves((SIZE, SIZE), "bf16")}


def _quantiser(recipe: str, out_dtype: str) -> Measurement:
    cupy = timing.hopper_cupy()
    x = with_tensor_scale(_inputs) if RECIPES[recipe].takes_tensor_scale else _inputs()
    want = stored_outputs(x, get_oracle(), recipe=recipe, out_dtype=out_dtype)
    copies = [
        {name: upload(array) for name, array in x.items()}
        | {name: cupy.asarray(~array) for name, array in want.items()}  # every byte starts wrong
        for _ in range(_COPIES)
    ]
    turns = cycle(copies)
    (seconds,) = timing.gpu_seconds([lambda: quantize_mx(**next(turns), recipe=recipe, out_dtype=out_dtype)])
    copy_rate = timing.copy_bytes_a_second()

    mismatches = sum(timing.count_differing(got[name].get(), want[name]) for got in copies for name in want)
    moved = sum(array.nbytes for array in (x["x"], *want.values()))
    return Measurement(
        "GB/s", moved / seconds / 1e9, copy_rate / 1e9, "a device copy", mismatches, find_gpu().name
    )


def benchmarks() -> timing.Benchmarks:
    for name, form in USUAL.items():
        yield f"quantize/{name}", partial(_quantiser, *form)
