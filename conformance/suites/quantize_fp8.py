"""Our FP8 quantisers against the model `lmdeploy.quantize_fp8`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.conformance.observe.cases import Case, Tensors, from_model
from zeroulp.conformance.observe.harness import DENSE, Harness, Placement
from zeroulp.conformance.suites.shipped_captures import shipped_captures
from zeroulp.device.compiler import Kernel
from zeroulp.device.kernels.quantize import kernel_for, launch_quantizer
from zeroulp.simulator.formats import E4M3, FORMATS, Array, widen


def _launch(gpu: Harness, x: Tensors, *, kernel: Kernel, rows: int, storage: Placement) -> None:
    m, n = x["x"].shape
    out = gpu.output("out", (m, n), E4M3.dtype, storage)
    scales = gpu.output(
        "out_scale", (-(-m // rows), -(-n // 128)), np.float32, Placement(4, column_major=True)
    )
    launch_quantizer(gpu.upload(x["x"], storage), rows, out, scales, None, kernel)


def case(
    name: str,
    about: str,
    inputs: Callable[[], Tensors],
    fmt: str,
    rows: int,
    storage: Placement = DENSE,
    software: bool = False,
) -> Case:
    """`software` takes the conversion that GPUs before Ada use, which have no instruction for it."""
    kernel = kernel_for(fmt, rows)
    if software:
        kernel = replace(kernel, defines=(*kernel.defines, ("CFG_SOFTWARE_FP8", 1)))
    return Case(
        name=f"quantize_fp8/{name}",
        about=about,
        kernel=kernel,
        inputs=inputs,
        launch=partial(_launch, kernel=kernel, rows=rows, storage=storage),
        **from_model("lmdeploy.quantize_fp8", block=(rows, 128)),
    )


def hard(name: str, m: int, n: int) -> Tensors:
    """Rows at every level of the format, one of zeros, and special values in the first 128 columns."""
    draws, fmt = Draws((name, m, n)), FORMATS[name]
    levels = np.linspace(fmt.bias, -fmt.bias, m).astype(int).tolist()
    x = np.stack([draws.floats((n,), level - 12, level, fmt) for level in levels])
    x[m // 2] = 0
    x[:, :128] = draws.sprinkle(x[:, :128], special_values(fmt), 500)
    return {"x": x}


def whole_range() -> Tensors:
    """Every third f16 value up to 448, in rows whose largest is 448, so that the factor is close to one."""
    values: Array = np.arange(0, 1 << 16, 3, dtype=np.uint16).view(np.float16)
    values = values[~(np.abs(widen(values)) > 448)]
    rows = np.resize(values, (-(-len(values) // 127), 127))
    return {"x": np.pad(rows, ((0, 0), (0, 1)), constant_values=448)}


def cases() -> Iterator[Case]:
    for fmt, (kind, rows) in product(("f16", "bf16"), (("rows", 1), ("blocks", 128))):
        about = "Ragged and misaligned, from subnormals to the largest values, with zeros, infinities and NaN"
        yield case(f"{kind}_{fmt}", about, partial(hard, fmt, 131, 139), fmt, rows, Placement(7, shift=1))
    about = "Values across e4m3's range, ties included"
    yield case("instruction_e4m3", about, whole_range, "f16", 128)
    yield case("software_e4m3", about, whole_range, "f16", 128, software=True)
    for capture in shipped_captures("lmdeploy_quantize_fp8"):
        name = f"lmdeploy_{capture.name.removeprefix('quant_')}"
        yield capture.attach(
            case(name, "", capture.inputs, capture.format_of("x"), capture.params["block"][0])
        )
