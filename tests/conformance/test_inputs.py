"""Users' recordings hold digests of drawn inputs, so the streams of `Draws` must never change."""

import hashlib

import numpy as np
import pytest

from zeroulp.conformance.inputs import Draws
from zeroulp.conformance.observe.libraries.calls import matmul
from zeroulp.conformance.suites.libraries import opposed, ordinary
from zeroulp.simulator.formats import FORMATS


def plain_floats(draws, shape, low, high, fmt, signed):
    field = np.clip(draws.integers(shape, low, high) + fmt.bias, 0, fmt.largest_code >> fmt.fraction_bits)
    fraction = draws.integers(shape, 0, 2**fmt.fraction_bits - 1)
    codes = np.minimum(field << fmt.fraction_bits | fraction, fmt.largest_code)
    codes |= draws.integers(shape, 0, int(signed)) * fmt.sign_bit
    return codes.astype(f"u{fmt.dtype.itemsize}").view(fmt.dtype)


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=list(FORMATS))
def test_floats_are_three_draws_of_integers(same_bits, fmt):
    draws, plain = Draws(1), Draws(1)
    for shape, low, high, signed in ((3, 9000), -6, 2, True), ((700,), -200, 200, False), ((0,), 0, 0, True):
        want = plain_floats(plain, shape, low, high, fmt, signed)
        same_bits(draws.floats(shape, low, high, fmt, signed), want)


def test_a_bell_is_twelve_bytes_added(same_bits):
    stream = hashlib.shake_128(b"7/1").digest(12 * 50)
    same_bits(Draws(7).bell((50,)), np.array([(sum(stream[i::50]) - 1530) / 256 for i in range(50)]))


def test_no_two_rows_of_a_large_operand_are_alike():
    b = ordinary(matmul(2, 3000, 400, "f16"))["b"]
    assert b.shape == (3000, 400)
    assert len({row.tobytes() for row in b}) == 3000


def test_opposed_products_cancel():
    x = opposed(matmul(2, 3000, 401, "f16"))
    assert not (x["a"].astype(np.float64) @ x["b"].astype(np.float64).T).any()
    assert np.count_nonzero(x["a"]) == 2 * 400
