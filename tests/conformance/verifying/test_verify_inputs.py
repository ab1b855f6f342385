"""The kernel and the reference each get their own inputs, which are alike in all but their types."""

from collections import OrderedDict
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

import zeroulp

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("simulation")

X = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
SOURCE = "__global__ void k(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x] / 3; }"


@pytest.fixture(scope="module")
def third():
    kernel = zeroulp.cuda_kernel(SOURCE, "k")

    def launch(x, out=None):
        out = torch.empty_like(x) if out is None else out
        kernel(1, int(np.prod(x.shape)), (x, out))
        return out

    return launch


@dataclass(frozen=True, slots=True)
class Frozen:
    w: object


class Cache:
    def __init__(self, w):
        self.layers, self.itself = [SimpleNamespace(w=w)], self

    @property
    def w(self):
        return self.itself.layers[0].w


def module_of(w):
    (module := torch.nn.Module()).register_buffer("w", w)
    return module


def w_of(holder):
    return holder.w if hasattr(holder, "w") else holder["w"]


@pytest.mark.parametrize(
    "holding", [Frozen, Cache, module_of, lambda w: OrderedDict(w=w), lambda w: MappingProxyType({"w": w})]
)
def test_a_tensor_is_copied_and_compared_whatever_holds_it(third, holding):
    def reference(state):
        w_of(state).div_(3)
        return torch.zeros(())

    def updating(state):
        third(w_of(state), w_of(state))
        return torch.zeros(())

    def forgetting(state):
        third(w_of(state))
        return torch.zeros(())

    state = holding(X.clone())
    assert zeroulp.verify(updating, reference, state=state).status == "right"
    with pytest.raises(zeroulp.MismatchError, match="the input state"):
        zeroulp.verify(forgetting, reference, state=state)
    assert torch.equal(w_of(state), X)


@pytest.mark.parametrize("whole", [X, X.numpy()], ids=["torch", "numpy"])
def test_the_references_inputs_share_memory_as_the_kernels_do(third, whole):
    def launch(cache, slot):
        third(slot, slot)
        return cache

    def reference(cache, slot):
        slot /= 3
        return cache

    assert zeroulp.verify(launch, reference, cache=whole, slot=whole[2]).status == "right"


def test_the_references_inputs_keep_their_strides(third):
    def reference(x):
        return x.as_strided((4, 64), (64, 1)) / 3

    def launch(x):
        return third(x.as_strided((4, 64), (64, 1)))

    assert zeroulp.verify(launch, reference, x=X[:, :8]).status == "right"


def test_one_buffer_for_both_is_refused(third):
    out = torch.zeros_like(X)
    with pytest.raises(zeroulp.InputError, match="same memory"):
        zeroulp.verify(lambda x: third(x, out), lambda x: out.copy_(x * 2), x=X)


def test_complex_tensors_are_compared_by_their_parts(third):
    def launch(z):
        return torch.view_as_complex(third(torch.view_as_real(z * z))) * z

    z = torch.complex(X[0], X[1])
    assert zeroulp.verify(launch, lambda z: (z**3).to(torch.complex64) / 3, z=z).residual < 1e-14
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.verify(launch, lambda z: z**3 / 3.000001, z=z)


def test_an_array_of_records_is_passed_on(third):
    table = np.zeros(2, [("scale", "f4"), ("count", "i2")])
    assert zeroulp.verify(lambda x, t: third(x), lambda x, t: x / 3, x=X, t=table).status == "right"


def test_a_reference_that_rounds_in_numpy_is_named_though_it_got_tensors(third):
    with pytest.raises(zeroulp.Undecided, match="the reference rounds"):
        zeroulp.verify(third, lambda x: (x.numpy() / 3).astype(np.float32).astype(float), x=X)


@pytest.mark.parametrize("x", [X.to("meta"), X.to_sparse()], ids=["meta", "sparse"])
def test_a_tensor_with_no_plain_values_is_refused(third, x):
    with pytest.raises(zeroulp.InputError, match="pass a dense one"):
        zeroulp.verify(third, lambda x: x / 3, x=x)


def test_a_function_that_takes_other_names_is_refused(third):
    with pytest.raises(zeroulp.InputError, match=r"the reference must take the inputs by name \(x\)"):
        zeroulp.verify(third, lambda a: a / 3, x=X)
    with pytest.raises(zeroulp.InputError, match=r"the kernel must take the inputs by name \(a\)"):
        zeroulp.verify(third, lambda a: a / 3, a=X)
