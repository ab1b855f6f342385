import numpy as np
import pytest

from zeroulp.simulator import FORMATS, InputError, convert, pack_nibbles, round_to, unpack_nibbles
from zeroulp.simulator.formats import bits, widen

NARROW = [name for name in FORMATS if name != "f32"]
FLOATS = [name for name in NARROW if not name.startswith("u")]


def all_values(fmt):
    return np.arange(1 << fmt.width_bits, dtype=f"u{fmt.dtype.itemsize}").view(fmt.dtype)


def ladder(fmt):
    """The non-negative finite values, ascending, so that a value's index is its code."""
    return widen(all_values(fmt)[: fmt.largest_code + 1])


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("saturate", [False, True])
def test_every_finite_value_keeps_its_code(name, saturate, same_bits):
    values = all_values(FORMATS[name])
    values = values[np.isfinite(widen(values))]
    same_bits(round_to(values, name, saturate=saturate), values)


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_agrees_with_ml_dtypes_on_every_16_bit_value_and_round_every_midpoint(name):
    fmt = FORMATS[name]
    steps = ladder(fmt)
    middle = bits(((steps + np.append(steps[1:], 2 * steps[-1] - steps[-2])) / 2).astype(np.float32))
    near = np.concatenate([middle - 1, middle, middle + 1]).view(np.float32)
    x = np.concatenate(
        [near, -near, *(all_values(FORMATS[wide]).astype(np.float32) for wide in ("f16", "bf16"))]
    )
    if fmt.nan_code is None:  # ml_dtypes turns NaN into -0, and the GPU into the largest value
        x = x[~np.isnan(x)]
    if name == "e8m0":  # ml_dtypes rounds subnormal float32 values up instead of to the nearest
        x = x[~((x > 0) & (x < 2.0**-126))]
    got, want = round_to(x, name), x.astype(fmt.dtype)
    nan = np.isnan(x)
    np.testing.assert_array_equal(bits(got)[~nan], bits(want)[~nan])
    assert (bits(got)[nan] == fmt.nan_code).all()


@pytest.mark.parametrize("name", NARROW)
def test_float64_beside_a_midpoint_is_rounded_once(name):
    steps = ladder(FORMATS[name])
    middle, code = (steps[:-1] + steps[1:]) / 2, np.arange(len(steps) - 1)
    np.testing.assert_array_equal(bits(round_to(np.nextafter(middle, 0), name)), code)
    np.testing.assert_array_equal(bits(round_to(np.nextafter(middle, np.inf), name)), code + 1)
    np.testing.assert_array_equal(bits(round_to(middle, name)), code + (1 if name == "e8m0" else code % 2))


@pytest.mark.parametrize(
    ("name", "saturated", "unsaturated"),
    [
        ("e4m3", [0x7E, 0xFE, 0x7F, 0x80], [0x7F, 0xFF, 0x7F, 0x80]),
        ("e5m2", [0x7B, 0xFB, 0x7F, 0x80], [0x7C, 0xFC, 0x7F, 0x80]),
        ("e4m3fnuz", [0x7F, 0xFF, 0x80, 0], [0x80, 0x80, 0x80, 0]),
        ("e5m2fnuz", [0x7F, 0xFF, 0x80, 0], [0x80, 0x80, 0x80, 0]),
        ("f16", [0x7BFF, 0xFBFF, 0x7FFF, 0x8000], [0x7C00, 0xFC00, 0x7FFF, 0x8000]),
        ("bf16", [0x7F7F, 0xFF7F, 0x7FFF, 0x8000], [0x7F80, 0xFF80, 0x7FFF, 0x8000]),
        ("e2m1", [7, 15, 7, 8], [7, 15, 7, 8]),
        ("e8m0", [0xFE, 0xFF, 0xFF, 0], [0xFF, 0xFF, 0xFF, 0xFF]),
        ("u8", [255, 0, 0, 0], [255, 0, 0, 0]),
        ("u4", [15, 0, 0, 0], [15, 0, 0, 0]),
    ],
)
def test_the_ends_of_the_range(name, saturated, unsaturated):
    x = [1e300, -np.inf, -np.nan, -0.0]
    assert bits(round_to(x, name, saturate=True)).tolist() == saturated
    assert bits(round_to(x, name)).tolist() == unsaturated


def test_convert_saturates_narrow_formats_only():
    x = np.float32([1e6])
    assert widen(convert(x, out_dtype="e4m3")) == 448
    assert widen(convert(x, out_dtype="f16")) == np.inf
    assert np.isnan(widen(convert(x, out_dtype="e4m3", saturate=False)))


@pytest.mark.parametrize("x", [np.array([2**53 + 1]), np.array([1j]), np.zeros(2, "V1")])
def test_what_would_be_misread_is_refused(x):
    with pytest.raises(InputError):
        round_to(x, "f32")


@pytest.mark.parametrize(
    ("order", "packed"),
    [
        ("low_first", [0x10, 0x32, 0x54, 0x76]),
        ("high_first", [0x01, 0x23, 0x45, 0x67]),
        ("halves", [0x40, 0x51, 0x62, 0x73]),
        ("interleaved", [0x20, 0x64, 0x31, 0x75]),
    ],
)
def test_nibble_orders(order, packed, same_bits):
    assert pack_nibbles(np.arange(8, dtype=np.uint8), order).tolist() == packed
    x = np.random.default_rng(0).integers(16, size=(3, 32), dtype=np.uint8).view(FORMATS["e2m1"].dtype)
    same_bits(unpack_nibbles(pack_nibbles(x, order), "e2m1", order), x)


@pytest.mark.parametrize(
    ("codes", "order"), [([16, 0], "low_first"), ([1, 2, 3], "halves"), ([1, 2], "other")]
)
def test_bad_nibbles_are_refused(codes, order):
    with pytest.raises(InputError):
        pack_nibbles(np.uint8(codes), order)
