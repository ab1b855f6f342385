"""The definitions against exact rational arithmetic, and the Numba forms against the definitions."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.conformance.suites.instructions import STEP_OPERANDS, arithmetic_inputs, step_inputs
from zeroulp.simulator import add, chain, fma, mul, round_to
from zeroulp.simulator.arithmetic.half import fma16
from zeroulp.simulator.fast import fma as fast_fma
from zeroulp.simulator.formats import BF16, F16, F32, bits

TWO = Fraction(2)


def rational_fma(a, b, c, ftz):
    a, b, c = (Fraction(0 if ftz and abs(x) < 2.0**-126 else x) for x in (a, b, c))
    if not (exact := a * b + c):
        return 0.0
    exponent = (
        abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    )  # the latter is a power of two
    place = TWO ** ((exponent if ftz else max(exponent, -126)) - 23)
    result = round(exact / place) * place
    if abs(result) >= TWO**128:
        return np.inf if result > 0 else -np.inf
    return 0.0 if ftz and abs(result) < TWO**-126 else float(result)


@pytest.mark.parametrize("ftz", [False, True])
def test_fma_is_correctly_rounded(ftz):
    x = arithmetic_inputs(300)["x"]
    x = x[np.isfinite(x).all(axis=1)]
    assert fma(*x.T, ftz=ftz).tolist() == [rational_fma(*row, ftz) for row in x.tolist()]


def test_known_traps():
    assert fma(4097, 4097, 2.0**-30) == 4097**2 + 1  # through float64 it would be a tie, and go down
    just_below = np.float32(1 - 2.0**-24)
    assert mul(just_below, 2.0**-126) == 2.0**-126
    assert mul(just_below, 2.0**-126, ftz=True) == 0
    assert bits(mul(-1, 0)) == 0x80000000
    assert bits(add(-0.0, 0.0)) == 0
    assert bits(add(np.inf, -np.inf)) == 0x7FFFFFFF


@pytest.mark.parametrize("ftz", [False, True])
def test_fast_fma_equals_the_definition(ftz, same_bits):
    a, b, c = arithmetic_inputs(20_000)["x"].T
    same_bits(fast_fma.fma(a, b, c, ftz=ftz), fma(a, b, c, ftz=ftz))
    for shapes in (
        [(70, 1), (1, 90), ()],
        [(70, 90), (70, 1), (90,)],
        [(), (), ()],
        [(2, 3, 4), (3, 1), (4,)],
        [(0, 3), (), (3,)],
    ):
        operands = [Draws(shape).floats(shape, -70, -60) for shape in shapes]
        same_bits(fast_fma.fma(*operands, ftz=ftz), fma(*operands, ftz=ftz))


@pytest.mark.parametrize(("a_format", "b_format"), STEP_OPERANDS, ids=lambda fmt: fmt.name)
def test_fast_step_equals_the_definition_on_hard_inputs(a_format, b_format, same_bits):
    for seed in range(4):
        for a, b, c in zip(*step_inputs(a_format, b_format, seed).values(), strict=True):
            for start in (c, None):
                same_bits(chain(a, b, start, oracle="cpu"), chain(a, b, start, oracle="numpy"))


@pytest.mark.parametrize(("a_format", "b_format"), STEP_OPERANDS, ids=lambda fmt: fmt.name)
@given(
    shape=st.tuples(st.integers(1, 40), st.sampled_from([1, 7, 127, 128, 129, 260]), st.integers(0, 100)),
    centre=st.floats(-1.1, 1.1),
    spread=st.sampled_from([0, 1, 4, 30, 300]),
    rarity=st.sampled_from([3, 100, 10**6]),
    accumulate=st.booleans(),
)
def test_fast_chain_equals_the_definition(
    a_format, b_format, shape, centre, spread, rarity, accumulate, same_bits
):
    (m, n, k), draws = shape, Draws((shape, centre))

    def draw(size, fmt):
        middle = round(centre * fmt.bias)
        x = draws.sprinkle(
            draws.floats(size, middle - spread, middle + spread, fmt), [0.0, -0.0], min(rarity, 100)
        )
        return draws.sprinkle(x, special_values(fmt), 10 * rarity)

    a, b, c = draw((m, k), a_format), draw((n, k), b_format), draw((m, n), F32) if accumulate else None
    same_bits(chain(a, b, c, oracle="cpu"), chain(a, b, c, oracle="numpy"))


@pytest.mark.parametrize("fmt", [F16, BF16], ids=lambda fmt: fmt.name)
def test_fast_fma16_equals_the_definition(fmt, same_bits):
    draws = Draws(fmt.name)
    for low, high in (
        (-200, 200),
        (-2, 2),
        (fmt.min_exponent // 2 - 6, fmt.min_exponent // 2),
        (fmt.bias // 2, fmt.bias // 2 + 1),
    ):
        a, b = draws.sprinkle(draws.floats((2, 50_000), low, high, fmt), special_values(fmt), 50)
        for c in (-0.0, draws.sprinkle(draws.floats((50_000,), -200, 200, fmt), special_values(fmt), 50)):
            same_bits(fast_fma.fma16(a, b, c, fmt), fma16(a, b, c, fmt))


def test_fma16_rounds_once():
    assert fma16(3, 87, 2.0**-100, BF16) == 262  # 261 is a tie, which even float64 would send down to 260
    assert fma16(3, 87, 0, BF16) == 260


def test_an_fp8_step_cuts_products_13_bits_below_the_largest():
    def dot(small):
        a, b = round_to([[256] + [small] * 31], "e4m3"), round_to([[256] + [1] * 31], "e4m3")
        return chain(a, b).item()

    assert dot(8) == 65536 + 31 * 8
    assert dot(7.5) == dot(-7.5) == 65536


def test_threads_change_no_bit(monkeypatch, same_bits):
    a, b = (Draws(rows).floats((rows, 64), -3, 3, STEP_OPERANDS[0][0]) for rows in (300, 600))
    monkeypatch.setenv("ZEROULP_THREADS", "7")
    same_bits(chain(a, b), chain(a, b, oracle="numpy"))
