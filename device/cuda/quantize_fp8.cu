// e4m3 codes with a float32 scale for each 1×128 group or 128×128 block. A warp takes 128 columns of its rows.
#include "elements.cuh"

using In = CFG_IN;
constexpr bool BLOCKS = CFG_BLOCK_ROWS == 128;
constexpr int WARPS = 8, WARP_ROWS = BLOCKS ? 16 : 1;

struct Problem {
  const In::Bits* x;
  u8* out;
  float* scale;
  i64 x_row, out_row, scale_row, scale_column;  // strides, in elements
  int m, n;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) quantize_fp8(const __grid_constant__ Problem problem) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row = (blockIdx.x * WARPS + warp) * WARP_ROWS, column = blockIdx.y * 128 + 4 * lane;

  float x[WARP_ROWS][4], top = 1e-8f;
  UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
    load_run<In>(x[r], problem.x + (row + r) * problem.x_row + column, row + r < problem.m ? problem.n - column : 0);
    UNROLL for (int i = 0; i < 4; ++i) top = fmaxf(top, fabsf(x[r][i]));  // fmaxf passes over NaN
  }
  UNROLL for (int distance = 16; distance; distance /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, distance));
  if constexpr (BLOCKS) {
    __shared__ float tops[WARPS];
    if (lane == 0) tops[warp] = top;
    __syncthreads();
    for (float other : tops) top = fmaxf(top, other);
  }

  if (row < problem.m && (BLOCKS ? threadIdx.x : lane) == 0) {
    const i64 at = row / CFG_BLOCK_ROWS * problem.scale_row + blockIdx.y * problem.scale_column;
    problem.scale[at] = mul_ftz(top, __uint_as_float(0x3B124925));  // rcp(448)
  }
  float inverse = mul_ftz(448.0f, rcp(top));
  if (BLOCKS) inverse = In::widen(In::narrow(inverse));
  UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
    UNROLL for (int i = 0; i < 4; ++i) x[r][i] = mul_ftz(x[r][i], inverse);
    if (row + r < problem.m) store_run<E4M3>(problem.out + (row + r) * problem.out_row + column, x[r], problem.n - column);
  }
}
