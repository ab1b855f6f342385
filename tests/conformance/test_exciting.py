import hashlib

import numpy as np
import pytest

import zeroulp

KINDS = "normal", "outliers", "cancelling", "offset"


def draw(seed=0):
    return zeroulp.Inputs(seed, arrays="numpy")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1,), (7,), (3, 1), (2, 3, 129)])
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "e4m3"])
def test_a_tensor_is_finite_and_repeats_with_its_seed(kind, shape, dtype, same_bits):
    x = getattr(draw(), kind)(*shape, dtype=dtype)
    assert x.shape == shape
    assert np.isfinite(x).all()
    same_bits(x, getattr(draw(), kind)(shape, dtype=dtype))


def test_each_seed_and_each_call_gives_other_values():
    first = draw()
    digests = {hashlib.sha256(x.normal(64).tobytes()).digest() for x in (first, first, draw(1))}
    assert len(digests) == 3


def test_sizes_are_ragged():
    sizes = draw()
    assert {sizes.size(64, 2, multiple_of=16) for _ in range(40)} == {144, 160, 176}


def test_each_kind_has_what_it_promises():
    outliers, cancelling, offset = (getattr(draw(), kind)(60, 1001).astype(float) for kind in KINDS[1:])
    typical = np.median(abs(outliers), 1)
    assert typical.max() > 50 * typical.min()
    assert (abs(outliers[::3, -1]) > 20 * typical[::3]).all()
    assert (abs(cancelling.sum(1)) < 1e-3 * abs(cancelling).sum(1)).all()
    assert (offset[::2] < 0).all()
    assert (offset[1::2] > 0).all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: zeroulp.Inputs(0.5), "must be an integer"),
        (lambda: zeroulp.Inputs(arrays="jax"), '"torch" or "numpy"'),
        (lambda: draw().normal(3, 0), "positive integers"),
        (lambda: draw().normal(1 << 20, 1 << 20), "choose a smaller one"),
        (lambda: draw().size(16, multiple_of=16), "no size lies between"),
        (lambda: draw().normal(3, dtype="int32"), "takes float types"),
    ],
)
def test_a_wrong_request_is_refused(call, words):
    with pytest.raises(zeroulp.InputError, match=words):
        call()
