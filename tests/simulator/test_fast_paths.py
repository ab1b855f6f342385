"""The short cuts of the Numba forms, each at the edges of what it accepts, against the definitions."""

from dataclasses import replace

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.conformance.suites.instructions import arithmetic_inputs
from zeroulp.simulator import fma, round_to
from zeroulp.simulator.architectures import ARCHITECTURES
from zeroulp.simulator.arithmetic import tensor_core
from zeroulp.simulator.fast import chain as fast
from zeroulp.simulator.fast import fma as fast_fma
from zeroulp.simulator.fast import ordinary as fast_ordinary
from zeroulp.simulator.fast import rounding as fast_rounding
from zeroulp.simulator.fast.common import every_code
from zeroulp.simulator.formats import BF16, E4M3, E5M2, F16, F32, FORMATS, bits, widen

ORDINARY = {
    f"{arch}-{core.operands[0]}": core
    for arch in ("volta", "ada", "hopper")
    for core in ARCHITECTURES[arch]
    if core.accumulator == F32 and not core.widened
}


def check_ordinary(a, b, core, same_bits):
    got = fast_ordinary.chain(a, b, core)
    assert got is not None
    same_bits(got, tensor_core.chain(a, b, None, core))


@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 64, 128), (5, 70, 300)], ids=str)
def test_ordinary_chains_equal_the_definition(name, shape, same_bits):
    (m, n, k), core, draws = shape, ORDINARY[name], Draws((name, shape))
    formats = FORMATS[core.operands[0]], FORMATS[core.operands[-1]]
    for low, high in ((0, 0), (-3, 3), (-40, 40), (-40, -36), (36, 40)):
        a, b = (
            draws.sprinkle(draws.floats((rows, k), low, high, fmt), [0.0, -0.0], 5)
            for rows, fmt in zip((m, n), formats, strict=True)
        )
        a, b = (np.where(np.isfinite(widen(x)), x, np.zeros_like(x)) for x in (a, b))
        a[1::3, k // 2 :] = 0  # steps that only pass c on
        if k > 2:  # sums that cancel, all but a few low bits
            a[::3, 1:-1:2], b[::2, 1:-1:2] = a[::3, :-2:2], -b[::2, :-2:2]
        check_ordinary(a, b, core, same_bits)


@pytest.mark.parametrize(("of_a", "of_b"), [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E5M2)], ids=lambda x: x.name)
def test_every_fp8_product_is_cut_on_every_grid(of_a, of_b, same_bits):
    """A pair that cancels sets the grid, which leaves the third product alone in the result."""
    xs, ys = (x[np.isfinite(widen(x))] for x in (every_code(of_a.dtype), every_code(of_b.dtype)))
    a, b = np.repeat(xs[:, None], 3, 1), np.repeat(ys[:, None], 3, 1)
    lows, highs = (
        [of_a.min_exponent, of_b.min_exponent],
        [int(np.log2(widen(x).max())) for x in (xs, ys)],
    )
    for top in range(sum(lows), sum(highs) + 1):
        first = min(highs[0], top - lows[1])
        a[:, :2], b[:, :2] = [2.0**first, -(2.0**first)], 2.0 ** (top - first)
        check_ordinary(a, b, ORDINARY["hopper-e4m3"], same_bits)


@pytest.mark.parametrize("small", [2.0**-9, -(2.0**-9), -(2.0**-7) * 1.75])
def test_a_tiny_fp8_product_is_cut_to_zero_beside_any_accumulator(small, same_bits):
    """The first step leaves from 2^13 to 2^21 in c, on both sides of where `_fp8_step` must stand back."""
    a, b = np.zeros((9, 64)), np.zeros((2, 64))
    a[:, :32], b[:, :32] = 2.0 ** np.arange(9)[:, None], [[256], [-256]]
    a[:, 32:], b[:, 32:] = small, 2.0**-9
    check_ordinary(round_to(a, E4M3), round_to(b, E4M3), ORDINARY["hopper-e4m3"], same_bits)


@pytest.mark.parametrize("name", ORDINARY)
def test_the_largest_ordinary_sums_do_not_overflow(name, same_bits):
    core = ORDINARY[name]
    largest = 2 - 2.0 ** -min(FORMATS[core.operands[0]].fraction_bits, 10)
    a = round_to(np.outer([largest, -largest], np.ones(4 * core.products)), core.operands[0])
    a[:, 1 : core.products] = 0  # the second step meets a c of its products' exponent
    a[:, 0] = 1.375
    check_ordinary(a, a, core, same_bits)


@pytest.mark.parametrize("odd", [2.0**41, 2.0**-41, 2.0**-130, np.inf, np.nan])
@pytest.mark.parametrize("side", [0, 1])
def test_one_operand_that_is_not_ordinary_is_noticed(odd, side, same_bits):
    operands, core = Draws("odd").floats((2, 70, 200), -2, 2, BF16), ORDINARY["hopper-bf16"]
    operands[side, -1, -1] = odd
    assert fast_ordinary.chain(*operands, core) is None
    same_bits(fast.chain(*operands, None, core), tensor_core.chain(*operands, None, core))


@pytest.mark.parametrize(
    "change",
    [{"aligned_bits": 12}, {"aligned_bits": 25}, {"kept_bits": 14}, {"products": 64}, {"floor_exponent": 0}],
    ids=str,
)
def test_records_near_the_fp8_one_keep_their_own_arithmetic(change, same_bits):
    (a, b), core = Draws("near").floats((2, 9, 150), -9, 3, E4M3), replace(ORDINARY["hopper-e4m3"], **change)
    same_bits(fast.chain(a, b, None, core), tensor_core.chain(a, b, None, core))


@pytest.mark.parametrize("ftz", [False, True])
def test_a_large_fma_broadcasts_and_notices_one_hard_case(ftz, same_bits):
    for shapes in ([(128, 1), (1, 128), ()], [(128, 128), (128, 1), (128,)], [(), (), (1 << 14,)]):
        operands = [Draws(shape).floats(shape, -9, 9) for shape in shapes]
        same_bits(fast_fma.fma(*operands, ftz=ftz), fma(*operands, ftz=ftz))
    edges = [
        (1 - 2.0**-24, 2.0**-126, -0.0),
        (2.0**-63 - 2.0**-87, 2.0**-63, 0),
        (2.0**-100, -(2.0**-100), 0),
    ]
    lone = [
        (2.0**-130, 2.0**100, 0),
        (2.0**100, 2.0**-149, 0),
        (2.0**-60, 2.0**-60, 2.0**-127),
        (np.inf, 0, 1),
    ]
    for case in (*edges, *lone, *arithmetic_inputs(100)["x"]):
        operands = np.ones((3, 128, 128), np.float32)
        operands[:, 77, -1] = case
        same_bits(fast_fma.fma(*operands, ftz=ftz)[77], fma(*operands[:, 77], ftz=ftz))


def beside_every_tie():
    """Every sign and exponent, with each run of ones in the fraction and its neighbours."""
    runs = np.array([(1 << high) - (1 << low) for high in range(24) for low in range(high + 1)])
    fractions = np.concatenate([runs - 1, runs, runs + 1]) & 0x7FFFFF
    return (np.arange(512)[:, None] << 23 | fractions).astype(np.uint32).view(np.float32)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("saturate", [False, True])
def test_fast_rounding_equals_the_definition(name, saturate, same_bits):
    halves = [every_code(fmt.dtype) for fmt in (F16, BF16)]
    beside_a_tie = np.nextafter(np.arange(fast_rounding.FEWEST_ELEMENTS) / 16, 0)  # float32 would round it
    for x in (beside_every_tie(), beside_every_tie().T[::2], *halves, beside_a_tie):
        assert x.size >= fast_rounding.FEWEST_ELEMENTS
        same_bits(fast_rounding.round_to(x, name, saturate=saturate), round_to(x, name, saturate=saturate))


def test_convert_takes_the_fast_form_and_leaves_its_input_alone(monkeypatch, same_bits):
    draws = Draws("convert")
    x = draws.sprinkle(draws.floats((300, 300), -12, 12), special_values(F32), 50)
    before, want = x.copy(), zeroulp.predict("convert", x=x, out_dtype="e4m3", oracle="numpy")
    monkeypatch.setattr(fast_rounding.formats, "round_to", pytest.fail)
    same_bits(zeroulp.predict("convert", x=x, out_dtype="e4m3"), want)
    assert x.flags.writeable
    assert (bits(x) == bits(before)).all()
