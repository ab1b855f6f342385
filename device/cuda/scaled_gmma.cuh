// One warpgroup's block-scaled FP8 product: accum = fma(u·v, a·bᵀ, accum), a TILE_K at a time.
//
// The tile is ITER × PIPE × BATCH atoms along each of M and N. A batch is committed as one group. All the
// PIPE batches of an iteration are issued before the first is awaited, so scaling one overlaps the next.
// Iterations follow each other, and reuse the registers of the unscaled products.
#pragma once
#include "wgmma.cuh"

constexpr int SCALE_BLOCK = 128;  // the columns that share a V, and the values of K that share a U

__host__ __device__ constexpr int widest_atom(int columns) {
  for (int n = 256; n >= 64; n -= 32)
    if (columns % n == 0) return n;
  return 0;
}

__host__ __device__ constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }

// Tiles start at multiples of TILE_N, so a block of V can end only at a multiple of STRIP within one.
template <int TILE_N>
struct ScaleColumns {
  static constexpr int STRIP = gcd(TILE_N, SCALE_BLOCK);
  static constexpr int COUNT = ceil_div(SCALE_BLOCK - STRIP + TILE_N, SCALE_BLOCK);  // of blocks that a tile touches

  // `v` begins with the block of the tile's first column, and `lead` is that column modulo SCALE_BLOCK.
  INLINE static float of(const float* v, int lead, int column) {
    const int block = column / SCALE_BLOCK, into_block = column % SCALE_BLOCK / STRIP * STRIP;
    if (into_block == 0 || block + 1 == COUNT) return v[block];
    return lead >= SCALE_BLOCK - into_block ? v[block + 1] : v[block];
  }
};

template <int TILE_M, int TILE_N, int TILE_K, int BATCH_M, int BATCH_N, int PIPE_M, int PIPE_N>
struct ScaledGmmaFP8_TN {
  static constexpr int OP_M = 64;
  static constexpr int OP_N = widest_atom(TILE_N / (BATCH_N * PIPE_N));
  static constexpr int OP_K = 32;
  static_assert(OP_N > 0 && TILE_N % (BATCH_N * PIPE_N) == 0, "no atom divides TILE_N / (BATCH_N * PIPE_N)");
  static_assert(TILE_M % (OP_M * BATCH_M * PIPE_M) == 0, "64 * BATCH_M * PIPE_M must divide TILE_M");

  static constexpr int ITER_M = TILE_M / (OP_M * BATCH_M * PIPE_M);
  static constexpr int ITER_N = TILE_N / (OP_N * BATCH_N * PIPE_N);

  using Columns = ScaleColumns<TILE_N>;
  static constexpr int V_COUNT = Columns::COUNT > 2 ? Columns::COUNT : 2;

  using Operand = Descriptor<TILE_K>;
  using Atom = float[OP_N / 2];
  using FragC = Atom[PIPE_M][PIPE_N][BATCH_M][BATCH_N];
  using AccumC = FragC[ITER_M][ITER_N];
  using FragU = float[ITER_M][PIPE_M][BATCH_M][2];  // a thread's two rows, 8 apart, in each atom
  using FragV = float[V_COUNT];                     // the block of the tile's first column, and the next

  static constexpr int STEP_MA = OP_M * TILE_K, STEP_NB = OP_N * TILE_K, STEP_K = OP_K;  // bytes

  INLINE static int atom_m(int iter, int pipe, int batch) { return (iter * PIPE_M + pipe) * BATCH_M + batch; }
  INLINE static int atom_n(int iter, int pipe, int batch) { return (iter * PIPE_N + pipe) * BATCH_N + batch; }

  // Calls visit(atom, first row, first column) for each atom of the accumulator.
  template <class Visit>
  INLINE static void for_each_atom(AccumC& accum, Visit visit) {
    UNROLL for (int im = 0; im < ITER_M; ++im) UNROLL for (int in = 0; in < ITER_N; ++in)
    UNROLL for (int pm = 0; pm < PIPE_M; ++pm) UNROLL for (int pn = 0; pn < PIPE_N; ++pn)
    UNROLL for (int bm = 0; bm < BATCH_M; ++bm) UNROLL for (int bn = 0; bn < BATCH_N; ++bn)
      visit(accum[im][in][pm][pn][bm][bn], atom_m(im, pm, bm) * OP_M, atom_n(in, pn, bn) * OP_N);
  }

  // `from_first_row` points at the scale of this thread's first row, among those of the tile's rows.
  INLINE static void load_u(FragU& u, const float* from_first_row) {
    UNROLL for (int im = 0; im < ITER_M; ++im) UNROLL for (int pm = 0; pm < PIPE_M; ++pm)
    UNROLL for (int bm = 0; bm < BATCH_M; ++bm) UNROLL for (int half = 0; half < 2; ++half)
      u[im][pm][bm][half] = from_first_row[atom_m(im, pm, bm) * OP_M + 8 * half];
  }

  // `lead` is the tile's first column modulo SCALE_BLOCK. `load_scales(u, v)` runs while the first products
  // are in flight, and `release()` as soon as the last one has read shared memory.
  template <class LoadScales, class Release>
  INLINE static void multiply(AccumC& accum, Operand a, Operand b, int lead, LoadScales load_scales,
                              Release release) {
    FragU u;
    FragV v;
    FragC product;
    UNROLL for (int im = 0; im < ITER_M; ++im) UNROLL for (int in = 0; in < ITER_N; ++in) {
      wgmma_fence();
      UNROLL for (int pm = 0; pm < PIPE_M; ++pm) UNROLL for (int pn = 0; pn < PIPE_N; ++pn) {
        UNROLL for (int k = 0; k < TILE_K / OP_K; ++k)
        UNROLL for (int bm = 0; bm < BATCH_M; ++bm) UNROLL for (int bn = 0; bn < BATCH_N; ++bn)
          wgmma(product[pm][pn][bm][bn], a.plus(atom_m(im, pm, bm) * STEP_MA + k * STEP_K).bits(),
                b.plus(atom_n(in, pn, bn) * STEP_NB + k * STEP_K).bits(), k > 0);
        wgmma_commit();
      }
      if (im == 0 && in == 0) load_scales(u, v);
      drain<0>(accum[im][in], product, u[im], v, lead, in, [&] {
        if (im == ITER_M - 1 && in == ITER_N - 1) release();
      });
    }
  }

 private:
  // Awaits and scales the batches of one iteration, from number BATCH on.
  template <int BATCH, class Done>
  INLINE static void drain(FragC& accum, FragC& product, float (&u)[PIPE_M][BATCH_M][2], FragV& v, int lead,
                           int in, Done done) {
    constexpr int pm = BATCH / PIPE_N, pn = BATCH % PIPE_N, PENDING = PIPE_M * PIPE_N - 1 - BATCH;
    wgmma_wait<PENDING>();
    if (PENDING == 0) done();
    UNROLL for (int bm = 0; bm < BATCH_M; ++bm) UNROLL for (int bn = 0; bn < BATCH_N; ++bn) {
      Atom& from = product[pm][pn][bm][bn];
      Atom& to = accum[pm][pn][bm][bn];
      pin(from);
      UNROLL for (int i = 0; i < OP_N / 2; ++i) {
        const int column = atom_n(in, pn, bn) * OP_N + i / 4 * 8;
        to[i] = fma_ftz(mul_ftz(u[pm][bm][i / 2 % 2], Columns::of(v, lead, column)), from[i], to[i]);
      }
    }
    if constexpr (PENDING > 0) drain<BATCH + 1>(accum, product, u, v, lead, in, done);
  }
};
