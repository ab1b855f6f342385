// A batched int8 GEMM whose epilogue is a visitor. The kernel owns the tiles and the stores; the visitor
// turns each exact sum into a float32.
//
// A visitor has a Params struct, a constructor (params, batch, first of four columns, N), begin_row(row),
// and visit(sum, which of the four columns).
#include "block_mma.cuh"
#include "elements.cuh"

using Out = CFG_OUT;

// What both visitors read: a scale for each row and each column, and perhaps a bias for each column.
struct RowAndColumnScales {
  template <class T>
  struct Vector {
    const T* base;
    i64 batch, step;  // strides, in elements
    INLINE T at(int b, int i) const { return base[b * batch + i * step]; }
  };
  struct Params {
    Vector<float> row_scale, column_scale;
    Vector<Out::Bits> bias;
  };

  const Params& params;
  int batch;
  float row_scale, column_scale[4], bias[4];

  INLINE RowAndColumnScales(const Params& params, int batch, int first, int n) : params(params), batch(batch) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int column = min(first + i, n - 1);
      column_scale[i] = params.column_scale.at(batch, column);
      // Adding -0 changes nothing, not even the sign of a zero.
      bias[i] = params.bias.base ? Out::widen(params.bias.at(batch, column)) : -0.0f;
    }
  }

  INLINE void begin_row(int row) { row_scale = params.row_scale.at(batch, row); }
};

// SGLang's order up to Ada: the scales meet first, and the bias is not fused.
struct ScalesFirst : RowAndColumnScales {
  using RowAndColumnScales::RowAndColumnScales;
  INLINE float visit(int sum, int i) const {
    return add_ftz(mul_ftz(__int2float_rn(sum), mul_ftz(column_scale[i], row_scale)), bias[i]);
  }
};

// SGLang's order on Hopper: the column's scale, then the row's, fused with the bias.
struct ColumnThenRow : RowAndColumnScales {
  using RowAndColumnScales::RowAndColumnScales;
  INLINE float visit(int sum, int i) const {
    return fma_ftz(row_scale, mul_ftz(column_scale[i], __int2float_rn(sum)), bias[i]);
  }
};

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
    visitor.begin_row(min(row + Block::run_row(run), problem.m - 1));
    UNROLL for (int i = 0; i < 4; ++i) x[run][i] = visitor.visit(sums.at[i], i);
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
