"""The oracle on the GPU against the NumPy definition, whichever form a run has picked."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from zeroulp.conformance.gpu_oracle import instructions
from zeroulp.conformance.gpu_oracle.arrays import GpuArray
from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.harness import Harness, Placement
from zeroulp.conformance.suites.steps import hard_inputs
from zeroulp.simulator.architectures import ARCHITECTURES, TensorCore
from zeroulp.simulator.arithmetic import float32, tensor_core
from zeroulp.simulator.arithmetic.int8_sums import exact_sums
from zeroulp.simulator.formats import F32, FORMATS, Array, bits, round_to, widen

_PADDED = Placement(16)  # so that NaN lies past the end of K
_NARROW = ("f16", "bf16", "e4m3", "e5m2")


def distinct_cores() -> dict[str, TensorCore]:
    """Each row that the GPU form takes, but only the first of those with the same arithmetic."""
    found: dict[TensorCore, str] = {}
    for arch, cores in ARCHITECTURES.items():
        for core in filter(instructions.takes, cores):
            operands = "fp8" if core.operands[1:] else core.operands[0].replace("f32", "tf32")
            arithmetic = replace(core, instruction="mma", evidence="measured")
            found.setdefault(arithmetic, f"{arch}_{operands}_{core.accumulator.name}")
    return {name: core for core, name in found.items()}


def chain_inputs(core: TensorCore, rows: int = 10, seed: int = 0) -> Tensors:
    """The hard steps, each with its c, and then a ragged chain from zero that crosses a tile's edge."""
    formats = [FORMATS[name] for name in core.operands]
    a, b = formats[0], formats[:2][-1]
    hard = hard_inputs(a, b, core.accumulator, core.products, seed)
    draws, k = Draws((a.name, core.products, seed)), 64 + core.products + 3
    return {
        "a": hard["a"][:, :rows],
        "b": hard["b"],
        "c": hard["c"][:, :rows].astype(np.float32),
        "long_a": draws.floats((3, k), -7, 2, formats[-1]),
        "long_b": draws.floats((67, k), -7, 2, a),
    }


def fma_inputs(side: int = 24) -> Tensors:
    """A column, a row and a matrix. Results lie round 2^-126, cancel, overflow, or are not finite."""
    draws, specials = Draws("fma"), special_values(F32)
    a, b = draws.floats((side, 1), -66, -61), draws.floats((side,), -66, -61)
    a[:3, 0], b[:3] = 2.0**-63 * (1 - np.arange(1, 4) * 2.0**-24), 2.0**-63 * (1 + np.arange(3) * 2.0**-23)
    a[-len(specials) :, 0], b[-len(specials) :] = specials, specials
    c = draws.sprinkle(draws.floats((side, side), -128, -124), specials, 4)
    c[:3], c[3:6] = -0.0, -float32.mul(a[3:6], b)
    return {"a": a, "b": b, "c": c}


def rounding_inputs(count: int = 40) -> Tensors:
    """For each format, ties and their neighbours all over its range and at both ends, and special values."""
    draws, x = Draws("rounding"), {}
    for fmt in (FORMATS[name] for name in _NARROW):
        ends = [0, 1, (1 << fmt.fraction_bits) - 1, fmt.largest_code - 1]
        codes = np.append(draws.integers((count,), 0, fmt.largest_code - 1), ends)
        low, high = (widen((codes + up).astype(f"u{fmt.dtype.itemsize}").view(fmt.dtype)) for up in (0, 1))
        ties = np.append((low + high) / 2, high[-1] + (high[-1] - low[-1]) / 2).astype(np.float32)
        near = (bits(ties).view(np.int32) + np.array([[-1], [0], [1]], np.int32)).view(np.float32)
        x[fmt.name] = np.concatenate([near.ravel(), -near.ravel(), special_values(F32)])[None]
    return x


def int8_inputs() -> Tensors:
    draws = Draws("int8 sums")
    a, b = (draws.integers((rows, 1100), -128, 127).astype(np.int8) for rows in (67, 5))
    a[0], b[0] = -128, -128
    return {"a": a, "b": b}


def _input(gpu: Harness, x: Array) -> GpuArray:
    return GpuArray(gpu.upload(bits(x), _PADDED), x.dtype)


def _output(gpu: Harness, name: str, shape: tuple[int, ...], dtype: Any) -> GpuArray:
    return GpuArray(bits(gpu.output(name, shape, dtype)), np.dtype(dtype))


def _launch_chain(gpu: Harness, x: Tensors, *, core: TensorCore) -> None:
    a, b, c, long_a, long_b = (_input(gpu, x[name]) for name in ("a", "b", "c", "long_a", "long_b"))
    out = _output(gpu, "out", c.shape, np.float32)
    for i in range(c.shape[0]):
        instructions.chain(a[i], b[i], c[i], core, out[i])
    shape = long_a.shape[0], long_b.shape[0]
    instructions.chain(long_a, long_b, None, core, _output(gpu, "long", shape, np.float32))


def _predict_chain(core: TensorCore, x: Tensors, _: object) -> Tensors:
    steps = [tensor_core.chain(a, b, c, core) for a, b, c in zip(x["a"], x["b"], x["c"], strict=True)]
    return {"out": np.stack(steps), "long": tensor_core.chain(x["long_a"], x["long_b"], None, core)}


def _launch_fma(gpu: Harness, x: Tensors, *, ftz: bool) -> None:
    a, b, c = (_input(gpu, x[name]) for name in "abc")
    instructions.fma(a, b, c, ftz=ftz, out=_output(gpu, "out", c.shape, np.float32))


def _launch_rounding(gpu: Harness, x: Tensors, *, saturate: bool) -> None:
    for name, values in x.items():
        out = _output(gpu, name, values.shape, FORMATS[name].dtype)
        instructions.round_to(_input(gpu, values), name, saturate=saturate, out=out)


def _predict_rounding(saturate: bool, x: Tensors, _: object) -> Tensors:
    return {name: round_to(values, name, saturate=saturate) for name, values in x.items()}


def _launch_int8(gpu: Harness, x: Tensors) -> None:
    out = _output(gpu, "out", (len(x["a"]), len(x["b"])), np.int32)
    instructions.exact_sums(_input(gpu, x["a"]), _input(gpu, x["b"]), out)


def _case(name: str, about: str, kernel: str, inputs: Any, launch: partial[None], predict: Any) -> Case:
    chosen = instructions.KERNELS[kernel]
    return Case(f"gpu_oracle/{name}", about, "the definition", chosen, inputs, launch, predict)


def chain_case(name: str, core: TensorCore) -> Case:
    return _case(
        name,
        "Cancellation, subnormals, the exponent floor, overflow, infinities and NaN; then a ragged chain",
        "chain",
        partial(chain_inputs, core),
        partial(_launch_chain, core=core),
        partial(_predict_chain, core),
    )


def cases() -> Iterator[Case]:
    for name, core in distinct_cores().items():
        yield chain_case(name, core)
    for on in (False, True):
        yield _case(
            "fma_flushed" if on else "fma_unflushed",
            "Results round 2^-126, cancellation, overflow, infinities and NaN",
            "multiply_add",
            fma_inputs,
            partial(_launch_fma, ftz=on),
            lambda x, _, ftz=on: {"out": float32.fma(**x, ftz=ftz)},
        )
        yield _case(
            "rounding_saturated" if on else "rounding_unsaturated",
            "Ties and their neighbours in f16, bf16, e4m3 and e5m2",
            "round_to",
            rounding_inputs,
            partial(_launch_rounding, saturate=on),
            partial(_predict_rounding, on),
        )
    yield _case(
        "int8_sums",
        "Ragged M, N and K, and a sum past 2^24",
        "exact_sums",
        int8_inputs,
        partial(_launch_int8),
        lambda x, _: {"out": exact_sums(**x)},
    )
