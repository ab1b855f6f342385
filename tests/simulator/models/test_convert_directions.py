"""Directed and stochastic rounding, against a search among a format's values and against the executor."""

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.simulator import FORMATS, InputError, convert
from zeroulp.simulator.formats import F32, bits, widen
from zeroulp.simulator.models.registry import MODELS

NARROW = ["f16", "bf16", "e4m3", "e5m2", "e4m3fnuz", "e2m3", "e3m2", "e2m1"]


def neighbours(name):
    """Values within the format's range, and the magnitudes below and above each."""
    fmt = FORMATS[name]
    grid = widen(np.arange(fmt.largest_code + 1).astype(f"u{fmt.dtype.itemsize}").view(fmt.dtype))
    draws = Draws(name)
    at, share = draws.integers((4000,), 0, len(grid) - 2), draws.integers((4000,), 0, 8) / 8
    magnitude = grid[at] + share * (grid[at + 1] - grid[at])
    below, above = grid[np.searchsorted(grid, magnitude, "right") - 1], grid[np.searchsorted(grid, magnitude)]
    return magnitude * (1 - 2 * draws.integers((4000,), 0, 1)), below, above


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("rounding", ["rz", "rm", "rp", "rna"])
def test_each_direction_takes_its_neighbour(name, rounding):
    x, below, above = neighbours(name)
    up = {"rz": False, "rm": x < 0, "rp": x > 0, "rna": 2 * abs(x) >= below + above}[rounding]
    got = widen(convert(x, out_dtype=name, rounding=rounding))
    np.testing.assert_array_equal(got, np.copysign(np.where(up, above, below), x))


@pytest.mark.parametrize("name", NARROW)
def test_stochastic_rounding_goes_up_when_the_sum_carries(name):
    (x, below, above), width = neighbours(name), 13 if name == "f16" else 16
    random = Draws("random").integers(x.shape, 0, 2**width - 1)
    up = abs(x) - below + (above - below) * random / 2**width >= above - below
    got = widen(convert(x, random.astype(np.uint16), out_dtype=name, rounding="rs"))
    np.testing.assert_array_equal(got, np.copysign(np.where(up, above, below), x))


@pytest.mark.parametrize(
    ("name", "word", "numbers"),
    [
        ("bf16", 0x8001_0002, [0x0002, 0x8001]),
        ("f16", 0xF001_E002, [0x0002, 0x1001]),
        ("e4m3", 0x8001_0003, [0x0003, 0xC000, 0x8001, 0x8001]),
        ("e2m1", 0x1280_3401, [0x8001, 0x8001, 0x1234, 0x2C48]),
    ],
)
def test_a_word_is_dealt_out_as_by_cvt(name, word, numbers, same_bits):
    x = np.repeat(1 + np.arange(1 << 16) * 2.0 ** -(16 + FORMATS[name].fraction_bits), len(numbers))
    words, each = np.full(1 << 16, word, np.uint32), np.tile(np.uint16(numbers), 1 << 16)
    same_bits(*(convert(x, random, out_dtype=name, rounding="rs") for random in (words, each)))


def test_e8m0_as_cvt_has_it():
    x = np.float32([0, 1e-45, 1, 1.1, -1.1, 3e38, np.inf, np.nan])
    assert bits(convert(x, out_dtype="e8m0", rounding="up")).tolist() == [0, 0, 127, 128, 128, 254, 254, 255]
    assert bits(convert(x, out_dtype="e8m0", rounding="rz")).tolist() == [0, 0, 127, 127, 127, 254, 254, 255]
    assert bits(convert(x, out_dtype="e8m0", rounding="rp", saturate=False))[5] == 255


@pytest.mark.parametrize(
    "form",
    [
        *(f"{mode}.{name}" for name in ("f16", "bf16") for mode in ("rz", "rm", "rp", "rz.satfinite")),
        *(f"{mode}.tf32" for mode in ("rn", "rz", "rna", "rna.satfinite")),
    ],
)
def test_it_equals_the_executors_cvt(simulation, same_bits, form):
    mode, *_, name = form.split(".")
    x = Draws(form).floats((1024,), -130, 127)
    x[:10], x[10:500] = special_values(F32), (bits(x[10:500]) & 0xFFFFF000).view(np.float32)
    kind, register = ("unsigned", "r") if name == "tf32" else ("unsigned short", "h")
    source = f"""extern "C" __global__ void f(const float* x, {kind}* y) {{
        asm("cvt.{form}.f32 %0, %1;" : "={register}"(y[threadIdx.x]) : "f"(x[threadIdx.x])); }}"""
    want = bits(convert(x, out_dtype=name, rounding=mode, saturate="satfinite" in form))
    zeroulp.cuda_kernel(source, "f")((1,), (1024,), (x, got := np.zeros_like(want)))
    same_bits(got, want)


@pytest.mark.parametrize(("name", "rounding"), [("e8m0", "rp"), ("tf32", "rz")])
def test_a_failure_names_the_direction(name, rounding):
    x = Draws(name).floats((256,), -4, 4, signed=False)
    got = convert(x, out_dtype=name, rounding=rounding)
    zeroulp.assert_exact(got, "convert", x=x, out_dtype=name, rounding=rounding)
    with pytest.raises(zeroulp.MismatchError, match=f"set rounding to {rounding}"):
        zeroulp.assert_exact(got, "convert", x=x, out_dtype=name)


def test_stochastic_rounding_is_checked_and_traced():
    x, random = Draws(1).floats((16, 16), -2, 2), Draws(2).integers((16, 16), 0, 65535).astype(np.uint16)
    arguments = {"x": x, "random": random, "out_dtype": "bf16", "rounding": "rs"}
    got = convert(**arguments)
    problem = MODELS["convert"].bind(arguments, {"out_dtype": "bf16", "rounding": "rs"})
    assert [problem.trace((3, j)).outputs[0].value.item() for j in range(16)] == got[3].tolist()
    with pytest.raises(zeroulp.MismatchError, match="truncated toward zero"):
        zeroulp.assert_exact(convert(x, out_dtype="bf16", rounding="rz"), "convert", **arguments)


@pytest.mark.parametrize(
    ("random", "rounding", "words"),
    [
        (None, "rs", "needs the tensor random"),
        (np.zeros(4, np.uint16), "rn", "set rounding to rs"),
        (np.zeros(3, np.uint16), "rs", "does not fit"),
        (np.full(4, 1 << 20, np.uint32), "rs", "does not fit"),
    ],
)
def test_random_numbers_that_do_not_fit_are_refused(random, rounding, words):
    with pytest.raises(InputError, match=words):
        convert(np.ones(4, np.float32), random, out_dtype="bf16", rounding=rounding)
