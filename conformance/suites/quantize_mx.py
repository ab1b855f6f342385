"""Our MX and NVFP4 quantiser against the model `quantize`. Outputs are compared as they are stored."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.harness import DENSE, Harness, Placement
from zeroulp.device.kernels.quantize_mx import RECIPES, kernel_for, output_shapes, quantize_mx
from zeroulp.simulator.formats import E2M1, FORMATS, bits, pack_nibbles, round_to, widen
from zeroulp.simulator.layouts.scales import to_128x4
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import Oracle

FLOOR, RCEIL, NVFP4 = "torchao.mx_floor", "torchao.mx_rceil", "torchao.nvfp4"
FORMS = [(recipe, out_dtype) for recipe, about in RECIPES.items() for out_dtype in about.out_dtypes]
USUAL = {"mxfp8": (RCEIL, "e4m3"), "mxfp4": (FLOOR, "e2m1"), "nvfp4": (NVFP4, "e2m1")}


def stored_outputs(x: Tensors, oracle: Oracle, *, recipe: str, out_dtype: str) -> Tensors:
    """The model's outputs as bytes: e2m1 packed, and the scales in tiles with their padding."""
    params = {"recipe": recipe, "out_dtype": out_dtype, "nan": "spread"}
    want = get_model("quantize").bind(x, params).predict(oracle)
    codes = pack_nibbles(want["out"], "low_first") if want["out"].dtype == E2M1.dtype else bits(want["out"])
    return {"out": np.ascontiguousarray(codes), "out_scale": to_128x4(bits(want["out_scale"]))}


def _launch(gpu: Harness, x: Tensors, *, storage: Placement, **form: Any) -> None:
    m, n = x["x"].shape
    codes_shape, scales_shape = output_shapes(m, n, **form)
    quantize_mx(
        gpu.upload(x["x"], storage),
        gpu.upload(x["tensor_scale"]) if "tensor_scale" in x else None,
        out=gpu.output("out", codes_shape, np.uint8, storage),
        out_scale=gpu.output("out_scale", scales_shape, np.uint8),
        **form,
    )


def case(
    name: str,
    about: str,
    inputs: Callable[[], Tensors],
    fmt: str,
    recipe: str,
    out_dtype: str,
    storage: Placement = DENSE,
) -> Case:
    return Case(
        name=f"quantize_mx/{name}",
        about=about,
        model="quantize",
        kernel=kernel_for(fmt, recipe, out_dtype),
        inputs=inputs,
        launch=partial(_launch, storage=storage, recipe=recipe, out_dtype=out_dtype),
        predict=partial(stored_outputs, recipe=recipe, out_dtype=out_dtype),
        params={"recipe": recipe, "out_dtype": out_dtype, "nan": "spread"},
    )


def with_tensor_scale(inputs: Callable[[], Tensors], scale: float | None = None) -> Tensors:
    """By default the scale is torchao's: the largest magnitude over 448 · 6."""
    x = inputs()["x"]
    scale = np.abs(widen(x)).max() / 2688 if scale is None else scale
    return {"x": x, "tensor_scale": np.array([scale], np.float32)}


def ordinary(name: str, m: int, n: int) -> Tensors:
    draws = Draws((name, m, n))
    return {"x": round_to(draws.fine_bell((m, n)) * draws.floats((m, 1), -4, 2), name)}


def hard(name: str, m: int, n: int) -> Tensors:
    """Rows at every level of the format, of zeros and of ties, with special values in the first columns."""
    draws, fmt = Draws((name, m, n)), FORMATS[name]
    levels = np.linspace(fmt.bias + 1, -fmt.bias, m).astype(int).tolist()
    x = np.stack([draws.floats((n,), level - 6, level, fmt) for level in levels])
    x[:, :64] = draws.sprinkle(x[:, :64], special_values(fmt), 60)
    # On each rule's threshold and just past it, as the largest of a group whose others are often ties.
    tops = np.array([4, 6, 7, 7.5, 7.75])
    tops = np.concatenate([tops, tops + 2.0 ** (2 - fmt.fraction_bits)])
    ties = draws.integers((len(tops), n), -32, 32) / 8
    ties[:, ::16] = tops[:, None]
    least = 2.0 ** (1 - fmt.bias - fmt.fraction_bits)
    rows = round_to(np.vstack([ties, ties[0] * 0, ties[0] * 8 * least]), fmt)
    x[m // 2 :][: len(rows)] = rows
    return {"x": x}


def every_value(name: str, binades: int) -> Tensors:
    """Each of the 65,536 codes once, among neighbours from so many binades. The NaNs come last."""
    fmt, codes = FORMATS[name], np.arange(1 << 16)
    magnitudes = codes & 0x7FFF
    places = magnitudes + Draws(name).integers(codes.shape, 0, binades << fmt.fraction_bits)
    order = np.argsort(np.where(magnitudes > fmt.largest_code + 1, 1 << 20, places), kind="stable")
    return {"x": order.astype(np.uint16).view(fmt.dtype).reshape(128, 512)}


def cases() -> Iterator[Case]:
    about = "Ragged, from subnormals to the largest values, with ties, zeros, infinities and NaN"
    storages = cycle((Placement(16), Placement(7, shift=1)))
    for recipe, out_dtype in FORMS:
        name = f"{recipe.removeprefix('torchao.')}_{out_dtype}_bf16"
        yield case(name, about, partial(hard, "bf16", 131, 138), "bf16", recipe, out_dtype, next(storages))
    for name, form in USUAL.items():
        yield case(f"{name}_f16", about, partial(hard, "f16", 35, 138), "f16", *form, next(storages))
    for name, scale in ("huge", 3e33), ("subnormal", 3e-39), ("zero", 0.0):
        inputs = partial(with_tensor_scale, partial(hard, "bf16", 35, 138), scale)
        yield case(f"nvfp4_{name}_tensor_scale", about, inputs, "bf16", *USUAL["nvfp4"], next(storages))

    for name, (recipe, out_dtype) in USUAL.items():
        inputs = partial(ordinary, "bf16", 37, 1056)
        if RECIPES[recipe].takes_tensor_scale:
            inputs = partial(with_tensor_scale, inputs)
        about = "Bell-shaped rows that span several thread blocks"
        yield case(f"{name}_ordinary", about, inputs, "bf16", recipe, out_dtype)
        for fmt in ("bf16", "f16"):
            inputs = partial(every_value, fmt, 4 << FORMATS[out_dtype].fraction_bits - 1)
            yield case(f"{name}_every_{fmt}", "Every 16-bit value", inputs, fmt, recipe, out_dtype)
