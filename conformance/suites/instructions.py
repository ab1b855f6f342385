"""Single instructions on hard inputs: conversions, float32 arithmetic and the tensor-core step."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.harness import Harness
from zeroulp.conformance.suites.steps import step_float64
from zeroulp.device.compiler import Kernel
from zeroulp.device.probes import wgmma
from zeroulp.simulator.architectures import tensor_core
from zeroulp.simulator.formats import BF16, E4M3, E5M2, F16, F32, FORMATS, Array, Format, bits, widen
from zeroulp.simulator.models.elementwise.convert import convert
from zeroulp.simulator.oracles import Oracle

_CONVERTED = (F16, BF16, E4M3, E5M2)
STEP_OPERANDS = ((E4M3, E4M3), (E5M2, E5M2), (E4M3, E5M2), (E5M2, E4M3), (F16, F16), (BF16, BF16))


def conversion_inputs() -> Tensors:
    """Midpoints between neighbouring codes and the float32 values beside them, the range's ends, and NaNs."""
    draws = Draws("convert")
    parts = [special_values(F32), draws.integers((1024,), 0, 2**32 - 1).astype(np.uint32).view(np.float32)]
    parts.append(np.array([0x7F800001, 0xFFC00000, 0x7FC00000], np.uint32).view(np.float32))
    for fmt in _CONVERTED:
        codes = np.arange(fmt.largest_code)
        codes = np.concatenate([codes[:64], codes[64 :: max(len(codes) // 300, 1) | 1], codes[-2:]])
        low, high = (widen(x.astype(f"u{fmt.dtype.itemsize}").view(fmt.dtype)) for x in (codes, codes + 1))
        middle = np.append((low + high) / 2, high[-1] + (high[-1] - low[-1]) / 2).astype(np.float32)
        beside = (bits(middle)[:, None] + np.arange(3, dtype=np.uint32) - 1).ravel().view(np.float32)
        parts += [beside, -beside]
    return {"x": np.concatenate(parts)}


def _launch_conversions(gpu: Harness, x: Tensors, *, formats: tuple[str, ...]) -> None:
    outputs = [gpu.output(name, x["x"].shape, FORMATS[name].dtype) for name in formats]
    wgmma.elementwise(wgmma.CONVERT, gpu.upload(x["x"]), *outputs)


def arithmetic_inputs(count: int = 1024) -> Tensors:
    """Triples (a, b, c): special values, cancellation, double-rounding traps, and results beside 2^-126."""
    draws, special = Draws("arithmetic"), np.append(special_values(F32), np.array([1, 2**-126], np.float32))
    a, b = draws.floats((2, count), -3, 3)
    near_one = 1 + draws.integers((2, count), -6, 6) * 2.0**-24
    sign = draws.integers((count,), 0, 1) * 2 - 1
    odd = 2 * draws.integers((2, count), 2048, 2896) + 1  # their products have 25 bits: ties
    triples: list[Any] = [
        np.stack(np.meshgrid(special, special, special)).reshape(3, -1),
        draws.floats((3, count), -127, 127),
        (a, b, -a * b),
        (*odd, sign * 2.0**-40),
        (near_one[0] * 2.0**-63, sign * near_one[1] * 2.0**-63, 0 * sign),
        (near_one[0] * 2.0**-75, -sign * near_one[1] * 2.0**-76, sign * 2.0**-126),
        (draws.floats((count,), -128, -124), b, draws.floats((count,), -128, -124)),
    ]
    return {
        "x": np.concatenate([np.stack([np.asarray(x, np.float32) for x in triple], 1) for triple in triples])
    }


def _launch_arithmetic(gpu: Harness, x: Tensors) -> None:
    wgmma.elementwise(wgmma.ARITHMETIC, gpu.upload(x["x"]), gpu.output("out", (len(x["x"]), 6), np.float32))


def _predict_arithmetic(x: Tensors, oracle: Oracle) -> Tensors:
    a, b, c = x["x"].T
    flushes = (False, True)
    results = [
        (oracle.add(a, c, ftz=ftz), oracle.mul(a, b, ftz=ftz), oracle.fma(a, b, c, ftz=ftz))
        for ftz in flushes
    ]
    return {"out": np.concatenate(results).T}


def _arithmetic_float64(x: Tensors) -> Array:
    a, b, c = widen(x["x"]).T
    with np.errstate(invalid="ignore"):
        return np.stack([a + c, a * b, a * b + c] * 2, 1)


def step_inputs(a_format: Format, b_format: Format, seed: int = 0) -> Tensors:
    """One 64×64 step for each way to stress the adder."""
    draws, shape = Draws((a_format.name, b_format.name, seed)), (64, 32 // a_format.dtype.itemsize)

    def operands(low: int, high: int, signed: bool = True) -> list[Array]:
        return [
            draws.floats(shape, max(low, -fmt.bias), min(high, fmt.bias + 1), fmt, signed)
            for fmt in (a_format, b_format)
        ]

    def mostly_zero(x: Array) -> Array:
        for _ in range(4):
            x = draws.sprinkle(x, [0.0, -0.0], 2)
        return x

    def accumulator(low: int, high: int) -> Array:
        return draws.floats((64, 64), low, high)

    bottom, top = max(a_format.min_exponent, b_format.min_exponent), min(a_format.bias, b_format.bias)
    small = operands(-1, 1)
    problems = [
        # Terms of all sizes, then the largest sum that one exponent allows.
        (*operands(-12, 12), accumulator(-12, 24)),
        (*operands(0, 0, signed=False), accumulator(-2, 1)),
        # An accumulator that cancels the products. Their float64 sum is exact in any order.
        (*small, (-widen(small[0]) @ widen(small[1]).T).astype(np.float32)),
        # Subnormal operands among zeros, with subnormal and zero accumulators.
        (
            mostly_zero(operands(-200, bottom)[0]),
            operands(-200, 2)[1],
            draws.sprinkle(accumulator(-130, -120), [0.0, -0.0], 2),
        ),
        # In bf16 these products lie round the exponent floor, and the sums round the least subnormal.
        (*operands(max(-80, bottom - 1), max(-66, bottom + 1)), mostly_zero(accumulator(-127, -127))),
        # Sums round 2^128, and in bf16 products beyond it.
        (
            *operands(min(60, top - 2), min(63, top + 1)),
            draws.sprinkle(accumulator(124, 127), special_values(F32)[[2, 7]], 3),
        ),
        # The whole range, with infinities and NaN.
        (
            *(
                draws.sprinkle(x, special_values(fmt), 24)
                for x, fmt in zip(operands(-200, 200), (a_format, b_format), strict=True)
            ),
            draws.sprinkle(accumulator(-127, 127), special_values(F32), 4),
        ),
    ]
    return {name: np.stack(parts) for name, parts in zip("abc", zip(*problems, strict=True), strict=True)}


def _launch_step(gpu: Harness, x: Tensors, *, kernel: Kernel) -> None:
    a, b, c = (gpu.upload(x[name]) for name in "abc")
    wgmma.step(kernel, a, b, c, gpu.output("out", x["c"].shape, np.float32))


def _predict_step(x: Tensors, oracle: Oracle) -> Tensors:
    core = tensor_core(x["a"], x["b"])
    return {
        "out": np.stack([oracle.chain(a, b, c, core) for a, b, c in zip(x["a"], x["b"], x["c"], strict=True)])
    }


def cases() -> Iterator[Case]:
    yield Case(
        "instructions/convert",
        "cvt.rn to f16 and bf16, and cvt.rn.satfinite to e4m3 and e5m2, round ties and the range's ends",
        "convert",
        wgmma.CONVERT,
        conversion_inputs,
        partial(_launch_conversions, formats=tuple(fmt.name for fmt in _CONVERTED)),
        lambda x, oracle: {
            fmt.name: convert(x["x"], out_dtype=fmt.name, oracle=oracle)  # type: ignore[arg-type]
            for fmt in _CONVERTED
        },
        lambda x: widen(x["x"]),
    )
    yield Case(
        "instructions/float32",
        "add, mul and fma, without and with flush to zero",
        "float32",
        wgmma.ARITHMETIC,
        arithmetic_inputs,
        partial(_launch_arithmetic),
        _predict_arithmetic,
        _arithmetic_float64,
    )
    for a, b in STEP_OPERANDS:
        kernel = wgmma.step_kernel(a.name, b.name)
        yield Case(
            f"instructions/wgmma_{a.name}_{b.name}",
            "Single steps: cancellation, subnormals, the exponent floor, overflow, infinities and NaN",
            "step",
            kernel,
            partial(step_inputs, a, b),
            partial(_launch_step, kernel=kernel),
            _predict_step,
            step_float64,
        )
