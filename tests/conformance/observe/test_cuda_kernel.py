"""`zeroulp.cuda_kernel`, as a user calls it."""

import ctypes
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import zeroulp
from zeroulp.conformance.dumps.readers.tensor_files import open_tensors
from zeroulp.conformance.observe.simulated.cuda_source import Source, compile_source
from zeroulp.conformance.observe.simulated.cuda_text import without_host_functions

pytestmark = [
    pytest.mark.usefixtures("simulation"),
    pytest.mark.filterwarnings("error::zeroulp.UncertainBitsWarning"),
]
KERNELS = Path(__file__).parents[2] / "data" / "kernels"
SCALE = """
template <class T, int N> __global__ void scale(const T* x, T* y, T factor, int n) {
  int i = blockIdx.x * N + threadIdx.x;
  if (i < n) y[i] = x[i] * factor;
}
"""


@pytest.mark.parametrize("path", sorted(KERNELS.glob("cuda_*.safetensors")), ids=lambda path: path.stem)
def test_a_capture_has_the_bits_of_an_h100(path, same_bits):
    file = open_tensors(path)
    launch = json.loads(file.metadata["launch"])
    want = {name[4:]: file.read(name) for name in file.entries if name.startswith("out.")}
    tensors = {name[3:]: file.read(name).copy() for name in file.entries if name.startswith("in.")}
    tensors |= {name: np.zeros_like(x) for name, x in want.items()}
    arguments = [
        tensors[x["tensor"]] if "tensor" in x else x.get("i32", x.get("f32")) for x in launch["args"]
    ]
    kernel = zeroulp.cuda_kernel(KERNELS / launch["source"], launch["kernel"], launch["flags"])
    kernel(launch["grid"], launch["block"], arguments, shared_mem=launch["shared_bytes"])
    for name, x in want.items():
        same_bits(tensors[name], x)


@pytest.fixture(scope="module")
def scale(simulation):
    return zeroulp.cuda_kernel(SCALE, "scale<float, 64>")


def test_a_template_with_plain_numbers(scale, same_bits):
    x, y = np.linspace(-3, 3, 100, dtype=np.float32), np.zeros(100, np.float32)
    scale(2, 64, (x, y, 0.1, 100))
    same_bits(y, x * np.float32(0.1))
    assert repr(scale) == "<simulated kernel scale<float, 64>(float const* x, float* y, float factor, int n)>"


def test_tensors_inside_a_session(scale):
    torch = pytest.importorskip("torch")
    with zeroulp.simulate() as run:
        x, y = torch.arange(64.0, device="cuda"), torch.empty(64, device="cuda")
        scale((1,), (64,), (x, y, np.float32(2), np.int32(64)))
        with pytest.raises(zeroulp.InputError, match="got an array of bfloat16; convert it to float32"):
            scale((1,), (64,), (x.bfloat16(), y, 2, 64))
    assert y.tolist() == list(range(0, 128, 2))
    assert [launch.grid for launch in run.launches] == [(1,)]


X = np.zeros(64, np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, X, 1.0), r"takes 4 arguments \(float const\* x, float\* y, float factor, int n\), but got 3"),
        (X, "must be a tuple"),
        (
            (np.zeros(64), X, 1.0, 64),
            r"argument 1 \(float const\* x\) got an array of float64; convert it to float32",
        ),
        ((X.view(np.int32), X, 1.0, 64), "array of int32; convert"),
        ((X.astype(">f4"), X, 1.0, 64), "byte order"),
        ((0, X, 1.0, 64), "got the int 0; pass a NumPy array"),
        (([1.0], X, 1.0, 64), "got the list"),
        ((X, X, np.float64(1), 64), r"got a float64 of 8 bytes; pass np.float32\(...\)"),
        ((X, X, np.int32(1), 64), "pass np.float32"),
        ((X, X, 2**24 + 1, 64), "pass np.float32"),
        ((X, X, X, 64), "got an array of float32; pass np.float32"),
        ((X, X, 1.0, 64.0), r"argument 4 \(int n\) got the float 64.0; pass np.int32"),
        ((X, X, 1.0, np.int64(64)), "pass np.int32"),
        ((X, X, 1.0, np.float32(64)), "pass np.int32"),
        ((X, X, 1.0, 2**31), "an integer that int32 holds"),
        ((X, X, 1.0, None), "pass np.int32"),
        ((zeroulp.TensorMap(X, (4,)), X, 1.0, 64), "is no CUtensorMap"),
    ],
)
def test_a_wrong_argument_is_told_what_to_pass(scale, arguments, message):
    with pytest.raises(zeroulp.InputError, match=message):
        scale(1, 64, arguments)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"grid": (1.5,)}, "grid is .* only integers"),
        ({"grid": (0,)}, "grid is"),
        ({"block": 2048}, "block is"),
        ({"shared_mem": 1 << 20}, "shared memory"),
        ({"reachable": X}, "must be a tuple of arrays"),
    ],
)
def test_a_launch_that_no_gpu_takes(scale, launch, message):
    with pytest.raises(zeroulp.InputError, match=message):
        scale(**{"grid": 1, "block": 64, "args": (X, X, 1.0, 64), **launch})


def test_an_access_past_an_array_names_it_and_the_line(scale):
    with pytest.raises(
        zeroulp.KernelError, match=r"^scale<float, 64>: .* byte 256 of x, which has 256, at kernel.cu:4"
    ) as caught:
        scale(2, 64, (X, np.zeros(128, np.float32), 1.0, 65))
    assert caught.value.kind == "out_of_bounds"


def test_ptx_by_its_plain_name():
    ptx = compile_source(Source(SCALE), ["scale<int, 32>"], ()).ptx
    x, y = np.arange(32, dtype=np.int32), np.zeros(32, np.int32)
    zeroulp.cuda_kernel(ptx, "scale<int,32>")(1, 32, (x, y, -3, 32))
    assert y.tolist() == list(range(0, -96, -3))
    with pytest.raises(zeroulp.InputError, match="takes no options"):
        zeroulp.cuda_kernel(ptx, "scale<int,32>", ["--use_fast_math"])


def test_ptx_with_no_signature_takes_numbers_only_where_it_has_their_type(tmp_path):
    (tmp_path / "put.ptx").write_text(""".version 8.0
        .target sm_90a
        .address_size 64
        .visible .entry put(.param .u64 out, .param .f32 x, .param .b32 y) {
          .reg .b64 %p; .reg .b32 %x, %y;
          ld.param.u64 %p, [out]; ld.param.b32 %x, [x]; ld.param.b32 %y, [y];
          st.global.v2.b32 [%p], {%x, %y};
        }""")
    put, out = zeroulp.cuda_kernel(str(tmp_path / "put.ptx"), "put"), np.zeros(2, np.float32)
    put(1, 1, (out, 3, np.float32(4)))
    assert out.tolist() == [3, 4]
    with pytest.raises(zeroulp.InputError, match=r"argument 3 \(.b32\) got the int 4; pass its 4 bytes"):
        put(1, 1, (out, 3, 4))


def test_narrow_floats_and_standard_headers(same_bits):
    source = """
    #include <cuda_runtime.h>
    #include <cuda_fp16.h>
    #include <cuda_bf16.h>
    #include <cuda_fp8.h>
    #include <algorithm>
    #include <cfloat>
    #include <climits>
    #include <cmath>
    #include <cstdint>
    #include <limits>
    #include <type_traits>
    namespace ours {
    static_assert(std::is_same_v<std::int32_t, int> && INT_MAX == INT32_MAX && INT64_MIN < 0);
    __global__ void narrow(const __nv_bfloat16* x, half bias, __nv_fp8_e4m3* y, float* constants) {
      y[threadIdx.x] = __nv_fp8_e4m3(std::max(std::fabs(float(x[threadIdx.x])), float(bias)));
      const float all[] = {FLT_MAX, std::numeric_limits<float>::epsilon(), -INFINITY, NAN, float(M_PI)};
      if (threadIdx.x < 5) constants[threadIdx.x] = all[threadIdx.x];
    }}"""
    kernel, x = zeroulp.cuda_kernel(source, "ours::narrow"), np.linspace(-9, 9, 32).astype(ml_dtypes.bfloat16)
    y, constants = np.zeros(32, np.uint8), np.zeros(5, np.float32)
    kernel(1, 32, (x, 1.5, y, constants))
    same_bits(
        y.view(ml_dtypes.float8_e4m3fn), np.maximum(abs(x.astype("f4")), 1.5).astype(ml_dtypes.float8_e4m3fn)
    )
    same_bits(constants, np.array([np.finfo("f4").max, 2**-23, -np.inf, np.nan, np.pi], np.float32))
    with pytest.raises(zeroulp.InputError, match=r"got the float 0.1; pass np.float16"):
        kernel(1, 32, (x, 0.1, y, constants))
    with pytest.raises(zeroulp.InputError, match="array of float16; convert it to bfloat16"):
        kernel(1, 32, (x.astype(np.float16), 1.5, y, constants))


def test_a_whole_program_with_its_own_headers(tmp_path):
    (tmp_path / "my include").mkdir()
    (tmp_path / "my include" / "far.cuh").write_text("#define FAR 100")
    (tmp_path / "near.cuh").write_text("#define DEVICE __device__ __forceinline__")
    (tmp_path / "program.cu").write_text("""
    #include <iostream>
    #include <stdio.h>
    #include <torch/extension.h>
    #include <vector>
    #include <far.cuh>
    #include "near.cuh"
    #define CHECK(call) check(call, "{")
    void check(cudaError_t status, const char* text);
    constexpr int twice(int x) { return 2 * x; }
    DEVICE int value() { return twice(threadIdx.x) + FAR + NEAR; }
    namespace { __global__ void fill(int* out) { out[threadIdx.x] = value(); } }
    template <class T> void launch(T* out) { fill<<<1, 4>>>(out); }
    torch::Tensor forward(torch::Tensor x) { launch(x.data_ptr<int>()); return x; }
    void check(cudaError_t status, const char* text) { if (status) std::cerr << text << '}'; }
    int main() {
    #ifdef NEAR
      std::vector<int> host(4);  // }
    #endif
      CHECK(cudaDeviceSynchronize());
    }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward); }
    """)
    options = ["-I", tmp_path / "my include", "-D", "NEAR=10", "-O3", "-gencode arch=compute_90,code=sm_90"]
    out = np.zeros(4, np.int32)
    zeroulp.cuda_kernel(tmp_path / "program.cu", "fill", options)(1, 4, (out,))
    assert out.tolist() == [110, 112, 114, 116]


def test_a_function_that_device_code_may_call_is_never_left_out():
    source = """
    #define CALL(x) helper(x)
    DEVICE float helper(float x) { return refused(x); }
    __device__ float helper(double x) { return x; }
    __global__ void k(float* x) { *x = CALL(*x); }
    """
    assert without_host_functions(source, "k", range(9)) == source


def test_constants_and_globals_keep_their_values():
    source = """
    __constant__ float weights[4];
    __device__ int calls = 5;
    extern "C" __global__ void weigh(float* x) {
      x[threadIdx.x] *= weights[threadIdx.x];
      atomicAdd(&calls, 1);
    }"""
    kernel, x = zeroulp.cuda_kernel(source, "weigh"), np.ones(4, np.float32)
    kernel.variable("weights", np.float32)[:] = 1, 2, 3, 4
    for _ in range(2):
        kernel(1, 4, (x,))
    assert (x.tolist(), kernel.variable("calls", np.int32).tolist()) == ([1, 4, 9, 16], [13])
    with pytest.raises(zeroulp.InputError, match="no variable 'weight'; there are: weights, calls"):
        kernel.variable("weight")


def test_a_structure_with_a_pointer():
    class Job(ctypes.Structure):
        _fields_ = (("out", ctypes.c_void_p), ("value", ctypes.c_int))

    source = "struct Job { int* out; int value; }; __global__ void work(Job job) { *job.out = job.value; }"
    kernel, out = zeroulp.cuda_kernel(source, "work"), np.zeros(1, np.int32)
    kernel(1, 1, (Job(out.ctypes.data, 7),), reachable=(out,))
    assert out[0] == 7
    with pytest.raises(zeroulp.KernelError, match="in no tensor that it was given"):
        kernel(1, 1, (Job(out.ctypes.data, 7),))
    with pytest.raises(zeroulp.InputError, match=r"\(Job job\) got a bytes of 12 bytes; pass its 16 bytes"):
        kernel(1, 1, (bytes(12),))


def test_a_cluster_reads_its_neighbours_shared_memory():
    source = """
    #include <cooperative_groups.h>
    __global__ void rotate(int* out) {
      extern __shared__ int mine[];
      auto cluster = cooperative_groups::this_cluster();
      mine[0] = blockIdx.x;
      cluster.sync();
      out[blockIdx.x] = *cluster.map_shared_rank(mine, (cluster.block_rank() + 1) % cluster.num_blocks());
      cluster.sync();
    }"""
    out = np.zeros(8, np.int32)
    zeroulp.cuda_kernel(source, "rotate")(8, 1, (out,), shared_mem=4, cluster=4)
    assert out.tolist() == [1, 2, 3, 0, 5, 6, 7, 4]


@pytest.mark.parametrize(
    ("parameter", "address"),
    [("const __grid_constant__ CUtensorMap map", "&map"), ("const CUtensorMap* map", "map")],
)
def test_a_tensor_map(parameter, address):
    source = """
    #include <cuda.h>
    __global__ void corner(PARAMETER, float* out) {
      __shared__ alignas(128) float box[2][4];
      __shared__ uint64_t barrier;
      unsigned to = __cvta_generic_to_shared(box), done = __cvta_generic_to_shared(&barrier);
      asm volatile("{ .reg .pred p; mbarrier.init.shared.b64 [%1], 1; fence.proxy.async;"
        "mbarrier.arrive.expect_tx.shared.b64 _, [%1], 32;"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%2, {4, 2}], [%1];"
        "again: mbarrier.try_wait.parity.shared.b64 p, [%1], 0; @!p bra again; }"
        :: "r"(to), "r"(done), "l"(ADDRESS) : "memory");
      for (int i = 0; i < 8; ++i) out[i] = box[i / 4][i % 4];
    }"""
    kernel = zeroulp.cuda_kernel(source, "corner", [f"-DPARAMETER={parameter}", f"-DADDRESS={address}"])
    x, out = np.arange(24, dtype=np.float32).reshape(3, 8), np.ones(8, np.float32)
    kernel(1, 1, (zeroulp.TensorMap(x, (2, 4)), out))
    assert out.tolist() == [20, 21, 22, 23, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("array", "box", "options", "message"),
    [
        (X.reshape(8, 8).T, (4, 4), {}, "contiguous rows"),
        (X[:60].reshape(10, 6), (4, 4), {}, "multiples of 16 bytes"),
        (X, (4, 4), {}, "must be 1 sizes"),
        (X, (3,), {}, "has 12 bytes"),
        (X, (16,), {"swizzle": 32}, "no less than the 64 bytes"),
        (X.view(np.int32), (4,), {"fill_nan": True}, "needs floats"),
        ([1], (4,), {}, "must be a NumPy array"),
    ],
)
def test_a_map_that_the_driver_would_refuse(array, box, options, message):
    with pytest.raises(zeroulp.InputError, match=message):
        zeroulp.TensorMap(array, box, **options)


def test_printf_and_assert(capsys):
    source = r"""
    #include <cassert>
    #include <cstdio>
    __global__ void say(int limit) { printf("%d: %.1f\n", blockIdx.x, 0.5f); assert(blockIdx.x < limit); }"""
    kernel = zeroulp.cuda_kernel(source, "say")
    kernel(2, 1, (2,))
    assert capsys.readouterr().out == "0: 0.5\n1: 0.5\n"
    with pytest.raises(
        zeroulp.KernelError, match=r"block \(1, 0, 0\) fails an assertion: blockIdx.x < limit"
    ):
        kernel(2, 1, (1,))


@pytest.mark.parametrize(
    ("source", "name", "options", "message"),
    [
        (SCALE, "scale", (), "scale names no one kernel.*A template needs its arguments"),
        ("__global__ void a() {}", "b", (), "The source has: a\\."),
        ("__global__ void a(int) {} __global__ void a(float) {}", "a", (), "The source has: _Z1ai, _Z1af"),
        ("__device__ void a() {}", "a", (), "The source has: none"),
        (
            "__global__ void a() {\n" + "".join(f"x{i} = 1;\n" for i in range(40)) + "}",
            "a",
            (),
            r'kernel.cu\(2\): error: identifier "x0".*and 37 more',
        ),
        ('#include "lost.h"', "a", (), "lost.h.*Give a header's folder"),
        ('__global__ void a() { asm("nonsense;"); }', "a", (), "nonsense"),
        ("__global__ void a() {}", "a", ["--nonsense"], "unrecognized option --nonsense"),
        ("__global__ void a() {}", "a", ["-arch=sm_100"], "compile it for sm_80 to sm_90a"),
        ("__global__ void a() {}", "a", ["-arch=sm_80", "-arch=sm_90"], "keep one"),
        ("__global__ void a() {}", "a", [1], "must be strings"),
        ("__global__ void a() {}", None, (), "must be the kernel's name"),
        ("missing.cu", "a", (), "missing.cu: No such file"),
        (b"text", "a", (), "source is bytes"),
    ],
)
def test_what_cannot_be_compiled_gets_a_short_error(source, name, options, message):
    with pytest.raises(zeroulp.InputError, match=f"(?s){message}") as caught:
        zeroulp.cuda_kernel(source, name, options)
    assert len(str(caught.value)) < 500


def test_a_block_that_needs_more_registers_than_an_h100_has():
    source = """__global__ void BOUNDS hold(float* x) {
      float kept[80];
      _Pragma("unroll") for (int i = 0; i < 80; ++i) kept[i] = x[i];
      __syncthreads();
      _Pragma("unroll") for (int i = 0; i < 80; ++i) x[80 + i] = kept[i];
    }"""
    x = np.arange(160, dtype=np.float32)
    with pytest.raises(zeroulp.InputError, match=r"needs \d+ registers .* __launch_bounds__\(1024\)"):
        zeroulp.cuda_kernel(source, "hold", ["-DBOUNDS="])(1, 1024, (x,))
    zeroulp.cuda_kernel(source, "hold", ["-DBOUNDS=__launch_bounds__(1024)"])(1, 1024, (x,))
    assert x.tolist() == [*range(80)] * 2


def test_a_grid_barrier_orders_blocks():
    source = """#include <cooperative_groups.h>
    __global__ void reverse(int* x, int* y, bool waits) {
      auto grid = cooperative_groups::this_grid();
      int i = grid.thread_rank();
      x[i] = i + 1;
      if (waits) grid.sync();
      y[i] = x[grid.size() - 1 - i];
    }"""
    kernel, (x, y) = zeroulp.cuda_kernel(source, "reverse"), np.zeros((2, 40 * 64), np.int32)
    with pytest.raises(zeroulp.KernelError, match="a race on"):
        kernel(40, 64, (x.copy(), y, False))
    kernel(40, 64, (x, y, True))
    assert y.tolist() == [*range(y.size, 0, -1)]


def test_a_sparse_tensor_is_refused(scale):
    torch = pytest.importorskip("torch")
    with pytest.raises(zeroulp.InputError, match="x is sparse or nested"):
        scale(1, 64, (torch.ones(4).to_sparse(), torch.ones(4), 1.0, 4))
