// An f16 or bf16 GEMM with K groups and split-K: one block for each tile and split. And its epilogue alone.
#include "epilogue.cuh"

struct Matrix {
  const u8* base;
  i64 pitch;  // in units of 16 bytes
};

struct Problem {
  Matrix a, b;
  const Matrix* b_table;  // null, or each group's own matrix
  const int* offsets;     // null for one group
  const int* indices;     // null, or the row of a for each row of the output
  i64 b_group;            // bytes from one group's matrix to the next, where there is no table
  int groups, m, n, k, a_rows, log_band;
};

// Offsets and indices are clamped, since the host may not have checked them.
INLINE int offset(const Problem& problem, int group) { return min(max(problem.offsets[group], 0), problem.m); }

// A group's row tiles start at a number that its own offset gives, at the price of one idle tile at most.
INLINE int first_tile(const Problem& problem, int group) { return offset(problem, group) / TILE_M + group; }

extern "C" __global__ void __launch_bounds__(Block::THREADS)
    gemm_split_k(const __grid_constant__ Problem problem, const __grid_constant__ EpilogueParam param) {
  await_earlier_launch();
  const int2 tile = swizzled_tile(problem.log_band);
  int group = 0, row = tile.x * TILE_M, row_end = problem.m;
  if (problem.offsets) {
    for (int end = problem.groups; end - group > 1;) {
      const int middle = (group + end) / 2;
      if (first_tile(problem, middle) <= tile.x) group = middle;
      else end = middle;
    }
    row = offset(problem, group) + max(tile.x - first_tile(problem, group), 0) * TILE_M;
    row_end = offset(problem, group + 1);
  }
  const int column = tile.y * TILE_N;
  if (row >= row_end || column >= problem.n) return;
  const Epilogue epilogue{param, tile.x * ceil_div(problem.n, TILE_N) + tile.y, row, row_end, column, problem.n};
  epilogue.begin();

  // Every split gets the same number of tile depths, and the last ones one more each.
  const int depths = ceil_div(2 * problem.k, CFG_DEPTH_BYTES), each = depths / gridDim.z;
  const int shorter = gridDim.z - depths % gridDim.z, split = blockIdx.z;
  const int start = (split * each + max(split - shorter, 0)) * CFG_DEPTH_BYTES;
  const int bytes = min((each + (split >= shorter)) * CFG_DEPTH_BYTES, 2 * problem.k - start);

  const Matrix a = problem.a;
  const Matrix b = problem.b_table ? problem.b_table[group] : Matrix{problem.b.base + group * problem.b_group, problem.b.pitch};
  Block block;
  block.multiply(
      a.base + start, b.base + start, bytes,
      [&](int r) {
        r = min(row + r, row_end - 1);
        return u32(a.pitch) * (problem.indices ? min(max(problem.indices[r], 0), problem.a_rows - 1) : r);
      },
      [&](int r) { return u32(b.pitch) * min(column + r, problem.n - 1); });
  epilogue.finish(block);
}

struct Partials {
  const float* sums;
  i64 split, row, column;  // strides, in elements
  int m, n;
};

// The given sums go into the accumulators, so they pass through the same rearrangement and semaphore.
extern "C" __global__ void __launch_bounds__(Block::THREADS)
    epilogue_alone(const __grid_constant__ Partials given, const __grid_constant__ EpilogueParam param) {
  const int row = blockIdx.x * TILE_M, column = blockIdx.y * TILE_N;
  const Epilogue epilogue{param, int(blockIdx.x * gridDim.y + blockIdx.y), row, given.m, column, given.n};
  epilogue.begin();
  Block block;
  block.for_each_pair([&](float* pair, int r, int c) {
    UNROLL for (int i = 0; i < 2; ++i)
      if (row + r < given.m && column + c + i < given.n)
        pair[i] = given.sums[blockIdx.z * given.split + (row + r) * given.row + (column + c + i) * given.column];
  });
  epilogue.finish(block);
}
