"""`verify` repeats each launch on a Hopper, where there is one."""

import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.observe.simulated.gpu import simulated_gpu
from zeroulp.conformance.verifying import gpu_launch
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import Gpu, import_cupy

pytestmark = pytest.mark.usefixtures("simulation")
X = np.random.default_rng(0).standard_normal((64, 32)).astype(np.float32)
SOURCE = """
__constant__ float factor;
extern "C" __global__ void scale(const float* x, float* y) {
  int i = blockIdx.x * 32 + threadIdx.x;
  y[i] = __expf(x[i]) * factor;
}
extern "C" __global__ void total(const float* x, float* y) {
  atomicAdd(y + threadIdx.x, x[blockIdx.x * 32 + threadIdx.x]);
}
extern "C" __global__ void placed(const float* x, float* y, int* addresses) {
  y[blockIdx.x * 32 + threadIdx.x] = x[blockIdx.x * 32 + threadIdx.x];
  if (threadIdx.x == 0) addresses[blockIdx.x] = (unsigned long long)x >> 20;
}
"""


def scale(x):
    kernel = zeroulp.cuda_kernel(SOURCE, "scale")
    kernel.variable("factor", np.float32)[:] = 3
    kernel(64, 32, (x, y := np.empty_like(x)), cluster=2)
    return y


def total(x):
    zeroulp.cuda_kernel(SOURCE, "total")(64, 32, (x, y := np.zeros(32, np.float32)))
    return y


def placed(x):
    """It stores an address, which is another on a GPU."""
    zeroulp.cuda_kernel(SOURCE, "placed")(64, 32, (x, y := np.empty_like(x), np.zeros(64, np.int32)))
    return y


@pytest.fixture
def idle_gpu(monkeypatch):
    """It leaves all memory as it was."""
    monkeypatch.setattr(gpu_launch, "hopper", lambda: Gpu(0, "idle GPU", (9, 0), 132, 0))
    monkeypatch.setattr(gpu_launch, "launch", lambda *arguments: None)


def test_other_bits_on_the_gpu_are_no_pass(idle_gpu):
    with pytest.raises(zeroulp.Undecided, match=r"other bits on the idle GPU than simulated, in .* of .*y"):
        zeroulp.verify(scale, lambda x: np.exp(x) * 3, x=X)


def test_atomic_sums_may_differ(idle_gpu):
    assert "the order of its atomics" in zeroulp.verify(total, lambda x: x.sum(0), x=X).summary()


def test_a_gpu_that_refuses_gets_a_note(idle_gpu, monkeypatch):
    def refuse(*arguments):
        raise DeviceUnavailable("cuMemAlloc gave CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(gpu_launch, "launch", refuse)
    summary = zeroulp.verify(scale, lambda x: np.exp(x) * 3, x=X).summary()
    assert "could not be run on the GPU" in summary
    assert "also ran" not in summary


def test_live_bits_are_the_simulated_ones(cupy):
    assert (
        "1 of 1 launches also ran on the NVIDIA"
        in zeroulp.verify(scale, lambda x: np.exp(x) * 3, x=X).summary()
    )


def test_live_bits_that_differ_are_seen(cupy):
    with pytest.raises(zeroulp.Undecided, match="other bits on the NVIDIA"):
        zeroulp.verify(placed, lambda x: x, x=X)


def test_the_arrays_of_a_simulated_cupy_are_out_of_reach_afterwards(idle_gpu):
    with simulated_gpu():
        left_over = import_cupy().asarray(X)
    with pytest.raises(zeroulp.Undecided, match="other bits on the idle GPU"):
        zeroulp.verify(scale, lambda x: np.exp(x) * 3, x=left_over.get())
