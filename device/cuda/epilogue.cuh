// What follows the main loop: the sum over K groups, the ordered sum over splits, per-row scale and bias,
// alpha and beta, gated SiLU, and one rounding. All of it flushes subnormals.
#pragma once
#include "block_mma.cuh"
#include "elements.cuh"

using Out = CFG_OUT;

struct EpilogueParam {
  Out::Bits* out;
  const Out::Bits* c;  // null where beta is zero
  const void* scale_bias;
  float4* partials;  // a tile's running sum, in the order of its threads
  int* locks;
  int* log;  // null, or for each tile a count and then the splits in the order in which they took its lock
  i64 out_row, c_row, scale_bias_row, scale_bias_pair;  // strides, in elements
  float alpha, beta;
  int scale_bias_type;  // 0 for f32, 1 for f16, 2 for bf16
  int gated;
};

// One lock for each tile: zero at rest, and otherwise the number of the split whose turn it is.
// It cannot deadlock as long as blocks start in grid order, where the split is the slowest axis.
struct Semaphore {
  int* lock;

  INLINE int peek() const {
    int value;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(lock) : "memory");
    return value;
  }

  // Split 0 calls this as it starts, long before a later split could have acted on a dirty lock.
  INLINE void check_clean() const {
    if (threadIdx.x == 0 && peek() != 0) assert(!"a split-K lock is dirty: do not share a workspace between streams");
  }

  INLINE void wait(int split) const {
    if (threadIdx.x == 0 && peek() != split) {
      const u32 start = coarse_time();
      while (peek() != split)
        if (coarse_time() - start > 2) assert(!"a split-K lock did not come within 8 seconds");
    }
    __syncthreads();
  }

  // The barrier orders every thread's stores before the one release.
  INLINE void post(int value) const {
    __syncthreads();
    if (threadIdx.x == 0) asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(lock), "r"(value) : "memory");
  }
};

struct Epilogue {
  const EpilogueParam& param;
  int tile, row, row_end, column, n;
  const int split = blockIdx.z, splits = gridDim.z;

  INLINE void begin() const {
    if (splits > 1 && split == 0) Semaphore{param.locks + tile}.check_clean();
  }

  INLINE void finish(Block& block) const {
    float x[Block::RUNS][4];
    block.rearrange();
    UNROLL for (int run = 0; run < Block::RUNS; ++run) UNROLL for (int group = 0; group < K_GROUPS; ++group) {
      const Block::Four part = Block::run(run, group);
      UNROLL for (int i = 0; i < 4; ++i) x[run][i] = group ? add_ftz(part.at[i], x[run][i]) : part.at[i];
    }
    if (splits > 1 && !sum_splits(x)) return;
    UNROLL for (int run = 0; run < Block::RUNS; ++run)
      if (row + Block::run_row(run) < row_end) store(x[run], row + Block::run_row(run), column + Block::run_column());
  }

 private:
  // Returns whether x is now the whole sum, which it is in the last split.
  INLINE bool sum_splits(float (&x)[Block::RUNS][4]) const {
    const Semaphore semaphore{param.locks + tile};
    float4* partials = param.partials + i64(tile) * (TILE_M * TILE_N / 4) + threadIdx.x;
    const bool last = split == splits - 1;
    if (split > 0) semaphore.wait(split);
    if (param.log && threadIdx.x == 0) {
      int* log = param.log + i64(tile) * (1 + splits);
      log[1 + atomicAdd(log, 1)] = split;
    }
    float4 before[Block::RUNS] = {};  // split 0 adds these zeros, which turns -0 and subnormals into +0
    if (split > 0) {
      UNROLL for (int run = 0; run < Block::RUNS; ++run) before[run] = __ldcg(partials + run * Block::THREADS);
    }
    UNROLL for (int run = 0; run < Block::RUNS; ++run) {
      float(&v)[4] = x[run];
      const float4 b = before[run];
      v[0] = add_ftz(v[0], b.x), v[1] = add_ftz(v[1], b.y), v[2] = add_ftz(v[2], b.z), v[3] = add_ftz(v[3], b.w);
      if (!last) __stcg(partials + run * Block::THREADS, float4{v[0], v[1], v[2], v[3]});
    }
    if (!last) semaphore.post(split + 1);
    else if (threadIdx.x == 0) *semaphore.lock = 0;  // only the next launch reads this
    return last;
  }

  INLINE float scale_or_bias(i64 at) const {
    if (param.scale_bias_type == 0) return static_cast<const float*>(param.scale_bias)[at];
    const u16 bits = static_cast<const u16*>(param.scale_bias)[at];
    return param.scale_bias_type == 1 ? F16::widen(bits) : BF16::widen(bits);
  }

  INLINE static float gated_silu(float gate, float value) {
    const float e = ex2(mul_ftz(gate, __uint_as_float(0xBFB8AA3B)));  // -log2(e)
    return mul_ftz(mul_ftz(gate, rcp(add_ftz(e, 1.0f))), value);
  }

  INLINE void store(float (&x)[4], int r, int first) const {
    if (param.scale_bias) {
      const i64 at = r * param.scale_bias_row;
      const float scale = scale_or_bias(at), bias = scale_or_bias(at + param.scale_bias_pair);
      UNROLL for (int i = 0; i < 4; ++i) x[i] = fma_ftz(x[i], scale, bias);
    }
    if (param.c) {
      float c[4];
      load_run<Out>(c, param.c + r * param.c_row + first, n - first);
      UNROLL for (int i = 0; i < 4; ++i) x[i] = fma_ftz(x[i], param.alpha, mul_ftz(c[i], param.beta));
    } else if (param.alpha != 1.0f) {
      UNROLL for (int i = 0; i < 4; ++i) x[i] = mul_ftz(x[i], param.alpha);
    }
    if (param.gated) {
      const float y[2] = {gated_silu(x[0], x[1]), gated_silu(x[2], x[3])};
      store_run<Out>(param.out + r * param.out_row + first / 2, y, (n - first) / 2);
    } else {
      store_run<Out>(param.out + r * param.out_row + first, x, n - first);
    }
  }
};
