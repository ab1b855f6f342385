"""No GPU and no recording. To see the bug found: pytest examples/triton_attention --runxfail"""

import pytest

import zeroulp

torch = pytest.importorskip("torch")
pytest.importorskip("triton")
import attention  # noqa: E402


def reference(q, k, v):
    return torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1) @ v


def inputs(kind="normal"):
    draw = zeroulp.Inputs(seed=0, dtype=torch.bfloat16)
    queries, keys = draw.size(attention.TILE, 1), draw.size(attention.TILE, 15)
    values = getattr(draw, kind)
    return {"q": draw.normal(2, queries, 64), "k": values(2, keys, 64), "v": values(2, keys, 64)}


def test_the_usual_tolerance_passes_the_first_draft():
    x = inputs()
    with zeroulp.simulate():
        got = attention.first_draft(**x)
    assert torch.allclose(got.float(), reference(*(y.float() for y in x.values())), rtol=1e-2, atol=1e-2)


@pytest.mark.xfail(raises=zeroulp.MismatchError, strict=True, reason="padding takes a share of the softmax")
def test_first_draft():
    zeroulp.verify(attention.first_draft, reference, **inputs())


@pytest.mark.parametrize("kind", ["normal", "outliers", "cancelling", "offset"])
def test_mended(kind):
    zeroulp.verify(attention.mended, reference, **inputs(kind))
