// A batched int8 GEMM with mma.sync, whose epilogue is a visitor.
#include "block_mma.cuh"
#include "int8_visitors.cuh"

struct Problem {
  const u8 *a, *b;
  Out::Bits* out;
  i64 a_batch, a_pitch, b_batch, b_pitch, out_batch, out_row;  // strides, in elements
  int m, n, k, log_band;
};

template <class Visitor>
INLINE void gemm_with_visitor(const Problem& problem, const typename Visitor::Params& params) {
  const int2 tile = swizzled_tile(problem.log_band);
  const int row = tile.x * TILE_M, column = tile.y * TILE_N, batch = blockIdx.z;
  if (column >= problem.n) return;
  Block block;
  block.multiply(
      problem.a + batch * problem.a_batch, problem.b + batch * problem.b_batch, problem.k,
      [&](int r) { return u32(problem.a_pitch / 16) * min(row + r, problem.m - 1); },
      [&](int r) { return u32(problem.b_pitch / 16) * min(column + r, problem.n - 1); });

  const int first = column + Block::run_column();
  Visitor visitor(params, batch, first, problem.n);
  block.rearrange();
  // All visits come before any store, so that their loads overlap.
  float x[Block::RUNS][4];
  UNROLL for (int run = 0; run < Block::RUNS; ++run) {
    const Block::Four sums = Block::run(run);
    const float of_row = Visitor::read_row(params, batch, min(row + Block::run_row(run), problem.m - 1));
    UNROLL for (int i = 0; i < 4; ++i) x[run][i] = visitor.visit(sums.at[i], of_row, i);
  }
  Out::Bits* out = problem.out + batch * problem.out_batch + first;
  UNROLL for (int run = 0; run < Block::RUNS; ++run) {
    const int r = row + Block::run_row(run);
    if (r < problem.m) store_run<Out>(out + r * problem.out_row, x[run], problem.n - first);
  }
}

extern "C" __global__ void __launch_bounds__(Block::THREADS)
    gemm_int8(const __grid_constant__ Problem problem, const __grid_constant__ CFG_VISITOR::Params params) {
  gemm_with_visitor<CFG_VISITOR>(problem, params);
}
