import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.inputs import Draws
from zeroulp.simulator import lg2, logf, round_to, torch_flash_attention
from zeroulp.simulator.models.attention.torch_flash_attention import MODEL, choose_splits


def inputs(heads, kv_heads, queries, keys, size, dtype="f16"):
    draws, shapes = Draws(size), {"q": (heads, queries), "k": (kv_heads, keys), "v": (kv_heads, keys)}
    return {name: round_to(draws.fine_bell((2, *shape, size)), dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("q", "k", "splits"),
    [  # the grids that PyTorch 2.11 launched on an H100
        ((1, 32, 1, 128), (1, 8, 4096, 128), 32),
        ((4, 32, 1, 128), (4, 8, 2000, 128), 8),
        ((16, 32, 1, 128), (16, 8, 777, 128), 2),
        ((1, 8, 1, 64), (1, 8, 20000, 64), 27),
        ((1, 1, 1, 128), (1, 1, 40000, 128), 105),
        ((1, 2, 1024, 128), (1, 2, 1024, 128), 8),
        ((1, 4, 1, 256), (1, 4, 9000, 256), 47),
        ((3, 48, 260, 128), (3, 48, 260, 128), 1),
    ],
)
def test_the_split_count_is_pytorchs(q, k, splits):
    assert choose_splits(q, k) == splits


@pytest.mark.parametrize("splits", [1, 3, 40])
@pytest.mark.parametrize(("queries", "keys", "causal"), [(5, 300, False), (70, 200, True), (70, 30, True)])
def test_both_forms_agree_and_compute_attention(queries, keys, causal, splits, same_bits):
    x = inputs(4, 2, queries, keys, 40)
    fast, plain = (
        torch_flash_attention(**x, causal=causal, splits=splits, partials=True, oracle=form)
        for form in ("cpu", "numpy")
    )
    for one, other in zip(fast, plain, strict=True):
        same_bits(one, other)
    np.testing.assert_allclose(fast.out, MODEL.float64(**x, causal=causal), atol=2e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x | {"q": x["q"][0]}, r"must be \[B, H, Sq, D\]"),
        (lambda x: x | {"q": x["q"][:, :3]}, "not a multiple"),
        (lambda x: x | {"k": x["k"][:, :, :0], "v": x["v"][:, :, :0]}, "at least one key"),
        (lambda x: x | {"splits": 129}, "1 to 128"),
        (lambda x: x | {"scale": -1.0}, "positive"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(zeroulp.InputError, match=message):
        zeroulp.predict("torch.flash_attention", **change(inputs(4, 2, 3, 9, 8)))


def test_the_logarithms_at_their_edges(same_bits):
    x, nan = np.float32([1, 0, -0.0, np.inf, -1, np.nan]), np.uint32(0x7FFFFFFF).view(np.float32)
    for log in (lg2, logf):
        same_bits(log(x), np.float32([0, -np.inf, -np.inf, np.inf, nan, nan]))
    assert (lg2(0.5), lg2(1e-40)) == (-1 + 2.0**-23, -np.inf)
