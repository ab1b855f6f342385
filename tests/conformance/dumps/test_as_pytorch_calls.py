"""Shapes and arguments that PyTorch's calls take."""

import numpy as np
import pytest

import zeroulp
from zeroulp.simulator import round_to


def whole(*shape, seed=0):
    """Their sums are exact in any order."""
    return np.random.default_rng(seed).integers(1, 4, shape).astype(np.float16)


def normal(*shape, fmt="f32", seed=0):
    return round_to(np.random.default_rng(seed).normal(size=shape), fmt)


@pytest.mark.parametrize("b_layout", ["kn", None])
@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [
        ((3, 16), (3, 16, 1)),
        ((1, 16), (3, 16, 1)),
        ((5, 16), (2, 3, 16, 1)),
        ((2, 1, 5, 16), (1, 3, 16, 7)),
        ((16,), (16, 7)),
        ((16,), (3, 16, 7)),
        ((2, 5, 16), (16,)),
        ((16,), (16,)),
    ],
)
def test_matmul_takes_vectors_and_batches_of_them(of_a, of_b, b_layout):
    a, b = whole(*of_a), whole(*of_b, seed=1)
    out = np.asarray(a @ b)
    zeroulp.assert_exact(out, "torch.matmul", a=a, b=b, b_layout=b_layout)
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.assert_exact(np.asarray(out + 1), "torch.matmul", a=a, b=b, b_layout=b_layout)


def test_no_batches_give_no_outputs():
    assert zeroulp.predict("torch.bmm", a=whole(0, 5, 16), b=whole(0, 16, 7)).shape == (0, 5, 7)


def test_a_convolutions_weights_are_one_matrix():
    a, b = whole(5, 16), whole(7, 16, seed=1)
    zeroulp.assert_exact(a @ b.T, "torch.matmul", a=a, b=b[..., None, None])


@pytest.mark.parametrize(
    ("params", "name"),
    [({}, "split_length"), ({"kernel": "gemvx"}, "tile_k"), ({"kernel": "gemmSN_NN"}, "tile_k")],
)
def test_a_huge_length_is_all_of_k(params, name):
    x = {"a": normal(3, 100), "b": normal(5, 100, seed=1), **params}
    want = zeroulp.predict("torch.matmul", **x, **{name: 100})
    zeroulp.assert_exact(want, "torch.matmul", **x, **{name: 10**30})


def test_a_huge_block_is_the_whole_tensor():
    x = normal(4, 64)
    zeroulp.assert_exact(zeroulp.predict("quantize", x=x, block=(0, 0)), "quantize", x=x, block=(10**30,) * 2)


@pytest.mark.parametrize("recipe", ["vllm.static", "torchao.nvfp4"])
def test_a_tensor_scale_may_be_a_python_number(recipe):
    x = {"x": normal(4, 64), "recipe": recipe}
    want = zeroulp.predict("quantize", **x, tensor_scale=np.float32(0.01))
    zeroulp.assert_exact(want, "quantize", **x, tensor_scale=0.01)


def test_enable_gqa_has_no_part_in_attention_alone(cli):
    x = {name: normal(1, 2 if name == "q" else 1, 8, 32, fmt="f16", seed=ord(name)) for name in "qkv"}
    np.savez("sdpa.npz", **x, out=zeroulp.predict("sdpa", **x), **{"kwargs.enable_gqa": True})
    assert cli("check", "sdpa.npz", "--model", "sdpa").code == 0
    a, b = whole(5, 16), whole(7, 16, seed=1)
    np.savez("linear.npz", a=a, b=b, out=a @ b.T, enable_gqa=True)
    assert cli("check", "linear.npz", "--model", "torch.matmul").code == 2


def test_a_kernel_is_named_as_the_docs_spell_it():
    x = {"a": normal(8, 600), "b": normal(40, 600, seed=1)}
    with pytest.raises(zeroulp.MismatchError, match="kernel=gemmSN_TN"):
        zeroulp.assert_exact(zeroulp.predict("torch.matmul", **x, kernel="gemmSN_TN"), "torch.matmul", **x)
