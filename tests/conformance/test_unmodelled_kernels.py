"""Correct outputs of kernels that no model has. Diagnosis must end soon, and blame nothing."""

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.diagnosis.search import Sample
from zeroulp.simulator import round_to


def normal(*shape, seed):
    return round_to(np.random.default_rng(seed).normal(size=shape), "f16")


def failure(out, model, **arguments):
    with pytest.raises(zeroulp.MismatchError) as caught:
        zeroulp.assert_exact(out, model, **arguments)
    return caught.value.result


@pytest.fixture
def tried(monkeypatch):
    """The texts of the hypotheses that were replayed."""
    texts, fit = [], Sample.fit
    monkeypatch.setattr(Sample, "fit", lambda self, h: texts.append(h.text) or fit(self, h))
    return texts


def test_no_whole_recipe_is_added_to_another_variant(tried):
    a, b = normal(16, 1024, seed=0), normal(202, 1024, seed=1)
    result = failure(round_to(a.astype(float) @ b.astype(float).T, "f16"), "torch.matmul", a=a, b=b)
    assert result["within_rounding"] is True
    assert any(text.startswith("cuBLAS picks") for text in tried)
    assert any("promoted" in text and ", and " in text for text in tried)
    assert not any("promoted" in text and "cuBLAS picks" in text for text in tried)


def test_a_kernel_without_key_warps_is_named_beside_a_stray_output():
    """cuDNN's own kernel for this shape has them, so their order is among the hypotheses."""
    x = {
        "q": normal(1, 4, 1, 64, seed=0),
        "k": normal(1, 1, 300, 64, seed=1),
        "v": normal(1, 1, 300, 64, seed=2),
    }
    out = zeroulp.predict("torch.cudnn_attention", **x, block_keys=64)
    out[0, 3, 0, 5] += 1
    result = failure(out, "torch.cudnn_attention", **x)
    assert result["within_rounding"] is False
    assert any("block_keys=64" in cause["text"] for cause in result["causes"])
