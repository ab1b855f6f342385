"""Single matrix instructions on hard inputs: tf32, f16 accumulators and FP8 `mma.sync`."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.conformance.observe.cases import Case, Tensors
from zeroulp.conformance.observe.harness import Harness
from zeroulp.device.compiler import Kernel
from zeroulp.device.probes import steps
from zeroulp.simulator.architectures import Instruction
from zeroulp.simulator.formats import E4M3, E5M2, F16, F32, Array, Format, bits, round_to, widen
from zeroulp.simulator.models.matmul.chain import chain
from zeroulp.simulator.oracles import Oracle

FP8_PAIRS = ((E4M3, E4M3), (E5M2, E5M2), (E4M3, E5M2))


class Probe(NamedTuple):
    instruction: Instruction
    a: Format
    b: Format
    accumulator: Format
    depth: int

    @property
    def types(self) -> tuple[str, str, str]:
        a, b = ("tf32" if fmt == F32 else fmt.name for fmt in (self.a, self.b))
        return a, b, self.accumulator.name

    @property
    def name(self) -> str:
        return "_".join([self.instruction, f"k{self.depth}", *self.types])


def hard_inputs(a: Format, b: Format, accumulator: Format, depth: int, seed: int = 0) -> Tensors:
    """One 64×8 problem for each way to stress the adder. No record is read, so none shapes its own test."""
    draws = Draws((a.name, b.name, accumulator.name, depth, seed))
    sides = ((steps.ROWS, depth), a), ((steps.COLUMNS, depth), b)
    top, least = accumulator.bias, accumulator.min_exponent - accumulator.fraction_bits

    def operands(low: int, high: int, signed: bool = True) -> list[Array]:
        """A range that a format does not reach moves to that format's end."""
        lows = (max(min(low, fmt.bias - 2), -fmt.bias) for _, fmt in sides)
        return [
            draws.floats(shape, start, min(max(high, 2 - fmt.bias), fmt.bias + 1), fmt, signed)
            for (shape, fmt), start in zip(sides, lows, strict=True)
        ]

    def sums(low: int, high: int) -> Array:
        return draws.floats((steps.ROWS, steps.COLUMNS), low, high, accumulator)

    def mostly_zero(x: Array) -> Array:
        for _ in range(3):
            x = draws.sprinkle(x, [0.0, -0.0], 2)
        return x

    def cancelled_by_c() -> tuple[Array, ...]:
        x, y = (round_to(z, F16).astype(z.dtype) for z in operands(-1, 1))  # their float64 sum is exact
        return x, y, round_to(-widen(x) @ widen(y).T, accumulator)

    def under_a_cancelled_pair(low: int, high: int) -> tuple[Array, ...]:
        (x, y), (large_x, large_y) = operands(low, high), operands(7, 8)
        x[:, 0], x[:, 1], y[:, :2] = large_x[:, 0], -large_x[:, 0], large_y[:, :1]
        return x, y, mostly_zero(sums(2 * low, 2 * high))

    def on_an_edge(spread: int, c: Array) -> tuple[Array, ...]:
        """One product lies where the result changes, and a tiny one decides, unless it is cut."""
        edge, pair = least - (accumulator == F16), []
        for (shape, fmt), half in zip(sides, (edge // 2, edge - edge // 2), strict=True):
            lowest = max(half - 6 if accumulator == F32 else least, fmt.min_exponent - fmt.fraction_bits)
            powers = np.zeros(shape)
            powers[:, 0] = np.ldexp(1.0, half)
            powers[:, 1] = np.ldexp(1.0, draws.integers(shape[:1], lowest, lowest + spread))
            pair.append(round_to(powers * (2 * draws.integers(shape, 0, 1) - 1), fmt))
        return (*pair, c)

    def with_specials(x: Array, fmt: Format, one_in: int) -> Array:
        low_nan = np.array([0x7F800001] * (fmt == F32), np.uint32).view(fmt.dtype)  # infinity, as a tf32
        return draws.sprinkle(x, np.append(special_values(fmt), low_nan), one_in)

    subnormal, wide = sums(-top, -top), operands(-200, 200)
    few_bits = (bits(subnormal) & (accumulator.sign_bit | 3)).view(accumulator.dtype)
    problems = [
        # Terms of all sizes, then the largest sum that one exponent allows.
        (*operands(-min(12, top // 2), min(12, top // 2 - 1)), sums(-12, min(24, top))),
        (*operands(0, 0, signed=False), sums(-2, 1)),
        # Cancellation lays bare the cut of the other terms, at 25 bits and at 13.
        cancelled_by_c(),
        under_a_cancelled_pair(-7, -1),
        under_a_cancelled_pair(-1, 4),
        # Subnormal operands among zeros, then sums round the least subnormal.
        (mostly_zero(operands(-200, -200)[0]), operands(-8, 8)[1], mostly_zero(subnormal)),
        (*operands(least // 2 - 4, least // 2), mostly_zero(few_bits)),
        # The exponent floor, and the exponent of a subnormal accumulator.
        on_an_edge(3, np.zeros_like(subnormal)),
        on_an_edge(8, few_bits),
        # Sums round the largest finite value, then the whole range with infinities and NaN.
        (
            *operands(top // 2 - 3, top // 2),
            draws.sprinkle(sums(top - 3, top), special_values(accumulator)[[2, 7]], 3),
        ),
        (
            with_specials(wide[0], a, depth),
            with_specials(wide[1], b, 2 * depth),
            with_specials(sums(-top, top), accumulator, 4),
        ),
    ]
    return {name: np.stack(parts) for name, parts in zip("abc", zip(*problems, strict=True), strict=True)}


def _launch(gpu: Harness, x: Tensors, *, kernel: Kernel) -> None:
    a, b, c = (gpu.upload(x[name]) for name in "abc")
    steps.step(kernel, a, b, c, gpu.output("out", x["c"].shape, x["c"].dtype))


def _predict(arch: str, instruction: Instruction, x: Tensors, oracle: Oracle) -> Tensors:
    problems = zip(x["a"], x["b"], x["c"], strict=True)
    return {"out": np.stack([chain(*p, arch=arch, instruction=instruction, oracle=oracle) for p in problems])}


def step_float64(x: Tensors) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(widen(x["c"]) + widen(x["a"]) @ widen(x["b"]).swapaxes(1, 2))


def case_of(probe: Probe, arch: str = "hopper") -> Case:
    kernel = steps.kernel_for(probe.instruction, *probe.types, probe.depth)
    return Case(
        f"steps/{probe.name}",
        "One instruction: cancellation, subnormals, the exponent floor, overflow, infinities and NaN",
        "step",
        kernel,
        partial(hard_inputs, probe.a, probe.b, probe.accumulator, probe.depth),
        partial(_launch, kernel=kernel),
        partial(_predict, arch, probe.instruction),
        step_float64,
    )


def cases() -> Iterator[Case]:
    """Those of Hopper's rows that the suites `instructions` and `mma` leave out."""
    probes = [Probe("mma", F32, F32, F32, 4), Probe("mma", F16, F16, F32, 8)]
    probes += [Probe("mma", a, b, F32, 32) for a, b in FP8_PAIRS]
    instruction: Instruction
    for instruction in ("mma", "wgmma"):
        probes += [Probe(instruction, F32, F32, F32, 8), Probe(instruction, F16, F16, F16, 16)]
        probes += [Probe(instruction, a, b, F16, 32) for a, b in FP8_PAIRS]
    return map(case_of, probes)
