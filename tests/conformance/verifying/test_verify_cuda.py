"""`zeroulp.verify` of CUDA kernels, against references in NumPy."""

import math
from functools import cache

import numpy as np
import pytest

import zeroulp

pytestmark = pytest.mark.usefixtures("simulation")
X = np.random.default_rng(0).standard_normal(1024).astype(np.float32) * 3


@cache
def compiled(expression):
    source = f"""#include <cuda_fp16.h>
    __global__ void each(const float* x, float* y) {{
      int i = blockIdx.x * 128 + threadIdx.x;
      float v = x[i] / 3;
      y[i] = {expression};
    }}"""
    return zeroulp.cuda_kernel(source, "each")


def each(expression, blocks=8):
    def launch(x):
        compiled(expression)(blocks, 128, (x, y := np.empty_like(x)))
        return y

    return launch


FUNCTIONS = {
    "expf(v)": np.exp,
    "logf(fabsf(v))": lambda v: np.log(abs(v)),
    "tanhf(v)": np.tanh,
    "erff(v)": np.vectorize(math.erf),
    "sinf(v * 30)": lambda v: np.sin(v * 30),
    "cosf(v * 1e5f)": lambda v: np.cos(v * 1e5),
    "__half2float(__hmul(__float2half(v), __float2half(v)))": np.square,
    "__shfl_xor_sync(~0u, v, 1)": lambda v: v.reshape(-1, 2)[:, ::-1].ravel(),
}


@pytest.mark.parametrize("expression", FUNCTIONS)
def test_a_function_is_right_and_a_hair_off_is_wrong(expression):
    true = FUNCTIONS[expression]
    assert zeroulp.verify(each(expression), lambda x: true(x / 3), x=X).bound < 1e-8
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.verify(each(expression), lambda x: true(x / 3) * 1.0001, x=X)


@pytest.mark.parametrize(
    ("expression", "true"),
    [
        ("powf(fabsf(v), 2.5f)", lambda v: abs(v) ** 2.5),
        ("hypotf(v, v + 1)", lambda v: np.hypot(v, v + 1)),
        ("erff(v) + 1e-9f", lambda v: np.vectorize(math.erf)(v) + 1e-9),
        ("asin(v / 7.0)", lambda v: np.arcsin(v / 7)),
    ],
)
def test_a_function_that_is_not_followed_is_never_wrong(expression, true):
    try:
        status = zeroulp.verify(each(expression), lambda x: true(x / 3), x=X).status
    except zeroulp.Undecided as error:
        status = "undecided" if "kernel.cu:5" in str(error) else str(error)
    assert status in ("right", "undecided")


def test_a_reference_that_rounds_is_named():
    with pytest.raises(zeroulp.Undecided, match=r"the reference rounds, at .*test_verify_cuda.py:\d+"):
        zeroulp.verify(each("v"), lambda x: (x.astype(np.float32) / 3).astype(np.float64), x=X)


def test_shadows_pass_from_launch_to_launch():
    assert zeroulp.verify(lambda x: each("v")(each("v")(x)), lambda x: x / 9, x=X).residual < 1e-15


@pytest.mark.parametrize(
    "launch",
    [lambda x: each("v")(x) / 3, lambda x: each("v")(x / 3), lambda x: each("v")(np.divide(x, 3, out=x))],
)
def test_work_that_numpy_rounds_is_no_fault_of_the_kernel(launch):
    with pytest.raises(zeroulp.Undecided, match="NumPy's work on"):
        zeroulp.verify(launch, lambda x: x / 9, x=X)


def test_an_output_that_was_never_written_is_wrong():
    with pytest.raises(zeroulp.MismatchError, match=r"never written(.|\n)*last 128 elements"):
        zeroulp.verify(each("v", blocks=7), lambda x: x / 3, x=np.zeros_like(X))
    assert isinstance(np.empty, type(np.zeros))


def test_a_bound_that_means_nothing_is_no_pass():
    with pytest.raises(zeroulp.Undecided, match="too wide"):
        zeroulp.verify(
            each("__half2float(__hmul(__float2half(v), __ushort_as_half(0x34cd)))"),
            lambda x: x * 0.10001,
            x=X,
        )


def test_a_huge_value_hides_no_error_in_the_rest():
    x = X.copy()
    x[5] = 3e30
    assert zeroulp.verify(each("v"), lambda x: x / 3, x=x).status == "right"
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.verify(each("v"), lambda x: x / 3 + 1e-6, x=x)


def test_many_small_errors_among_large_values_are_no_pass():
    x = X * np.logspace(-12, 12, X.size, dtype=np.float32)
    with pytest.raises(zeroulp.Undecided, match="too small beside its largest"):
        zeroulp.verify(each("v"), lambda x: x / 3 + 1e-3, x=x)


@pytest.mark.parametrize(
    ("type", "step"), [("int", "atomicMax(y, x[i])"), ("float", "*y = fmaxf(*y, x[i])")], ids=["int", "float"]
)
def test_a_maximum_that_starts_from_unwritten_memory_is_refused(type, step):
    source = f"__global__ void top(const {type}* x, {type}* y) {{ for (int i = 0; i < 1024; i++) {step}; }}"
    kernel, x = zeroulp.cuda_kernel(source, "top"), X.astype(f"{type}32")

    def launch(x, start=None):
        y = np.empty((), x.dtype)
        if start is not None:
            y[...] = start
        kernel(1, 1, (x, y))
        return y

    assert zeroulp.verify(lambda x: launch(x, -99), lambda x: x.max(), x=x).status == "right"
    with pytest.raises(zeroulp.KernelError, match=r"out changes with .*np.empty, at .*cuda.py:\d+"):
        zeroulp.verify(launch, lambda x: x.max(), x=x)


def test_a_constant_that_enters_as_an_integer_is_no_fault():
    with pytest.raises(zeroulp.Undecided, match="cannot follow"):
        zeroulp.verify(each("hypotf(x[i], 0.3f)"), lambda x: np.hypot(x, 0.3), x=X)
    assert zeroulp.verify(each("hypotf(x[i], 0.5f)"), lambda x: np.hypot(x, 0.5), x=X).status == "right"


@pytest.mark.parametrize("decay", [0.9, 0.95, 0.999, 0.9999])
def test_a_decay_that_the_compiler_takes_from_one_is_known(decay):
    launch = each(f"(1 - {decay}f) * x[i]")
    assert zeroulp.verify(launch, lambda x: (1 - decay) * x, x=X).residual < 1e-12
    with pytest.raises(zeroulp.MismatchError):
        zeroulp.verify(launch, lambda x: (1 - decay) * x * 1.00001, x=X)


def test_an_output_that_is_all_nan_is_no_pass_beside_a_good_one():
    def launch(x):
        return each("v")(x), each("sqrtf(-1 - v * v)")(x)

    with pytest.raises(zeroulp.Undecided, match=r"all of the reference's out\[1\] is NaN"):
        zeroulp.verify(launch, lambda x: (x / 3, x * np.nan), x=X)
