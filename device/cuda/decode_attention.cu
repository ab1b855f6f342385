// SIMT decode attention: a block takes HEADS query heads of one sequence over one run of 64-token tiles.
//
// Lane 8r + j of warp w takes tokens 16w + 4n + r of each tile, and an eighth of the head. So each head has 16
// streams with an online softmax of their own, which meet only in the merge. A thread copies just the bytes
// that it will use itself, and the main loop needs no barrier.
#include "kv_cache.cuh"

constexpr int HEADS = CFG_HEADS, THREADS = 128, TILE = 64, DIMS = D / 8;
constexpr int STAGES = __CUDA_ARCH__ >= 800 ? CFG_STAGES : 1;  // each holds a tile of K or of V; 1 means plain loads
constexpr int LANE_BYTES = ROW_BYTES / 8, PIECE_BYTES = LANE_BYTES % 16 == 0 ? 16 : LANE_BYTES % 8 == 0 ? 8 : 4;
constexpr int PIECES = LANE_BYTES / PIECE_BYTES, PIECE_WORDS = PIECE_BYTES / 4;
#define MINUS_INFINITY __uint_as_float(0xFF800000)

struct Problem {
  const u16* q;  // [sequences, query heads, D]
  void* out;
  float *partial_o, *partial_m, *partial_l;  // [sequences, query heads, splits] and, for the first, D
  const int* lengths;
  int query_heads, splits, window;
  float scale_log2;
};

// The positions that count, and the tiles that each part of them takes.
struct Span {
  int begin, end, each, parts;

  INLINE Span(const Problem& problem, const Cache& cache, int sequence) {
    end = min(i64(max(problem.lengths[sequence], 0)), i64(cache.table_width) * cache.page_tokens);
    begin = problem.window ? max(end - problem.window, 0) : 0;
    const int tiles = ceil_div(end, TILE) - begin / TILE;
    each = max(ceil_div(tiles, problem.splits), 1);
    parts = ceil_div(tiles, each);
  }
};

INLINE float rescale_factor(float maximum, float new_maximum, float scale_log2) {
  return new_maximum == MINUS_INFINITY ? 0.0f : ex2(mul_ftz(add_ftz(maximum, -new_maximum), scale_log2));
}

INLINE void store(const Problem& problem, i64 at, float x) {
  if (CFG_FLOAT_OUT) static_cast<float*>(problem.out)[at] = x;
  else static_cast<u16*>(problem.out)[at] = pair_of(x, x);
}

INLINE int dimension(int element) {
  const int column = threadIdx.x % 8;
  return QUANTISED ? column * DIMS + element : element / 8 * 64 + column * 8 + element % 8;
}

using Piece = Run<u32, PIECE_WORDS>;

// A thread's share of one token of K or V.
struct Row {
  Piece pieces[PIECES];
  u32 scale_zero;

  INLINE u32 pair(int i) const {  // elements 2i and 2i + 1, as T
    constexpr int PAIRS_A_WORD = DIMS * 2 / LANE_BYTES;
    const u32 word = pieces[i / PAIRS_A_WORD / PIECE_WORDS].at[i / PAIRS_A_WORD % PIECE_WORDS];
    if constexpr (!QUANTISED) return word;
    else return fma_pair(code_pair(word, i % PAIRS_A_WORD), twice(scale_zero), twice(scale_zero >> 16));
  }
};

struct Stage {
  Piece pieces[4][PIECES][THREADS];
  u32 scale_zero[QUANTISED ? 4 : 1][QUANTISED ? THREADS : 4];
};

struct Merge {
  float maximum[4][HEADS], total[4][HEADS], output[4][HEADS][D];
};
static_assert(STAGES * sizeof(Stage) <= CFG_SHARED_BYTES && sizeof(Merge) <= CFG_SHARED_BYTES);

extern __shared__ __align__(16) u8 shared[];

// Gives K, then V, of each tile from the last to the first. Slots past the end arrive as zeros, scales included,
// so that nothing left in a page can reach the output.
class Loader {
 public:
  INLINE Loader(const Cache& cache, int sequence, int head, int first, int last, int end)
      : cache(cache), sequence(sequence), head(head), first(first), end(end), tile(last) {
    upcoming = cache.row(sequence, head, tile * TILE);
    UNROLL for (int i = 0; i < STAGES - 1; ++i) issue(i % 2);
  }

  INLINE static int token(int step) { return threadIdx.x / 32 * 16 + 4 * step + threadIdx.x % 32 / 8; }

  INLINE const Stage& next(bool of_v) {
    issue((of_v + STAGES - 1) % 2);
    if constexpr (STAGES > 1) asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    return reinterpret_cast<Stage*>(shared)[slot];  // the oldest, which the next issue overwrites
  }

  INLINE static Row read(const Stage& stage, int step) {
    Row row;
    UNROLL for (int i = 0; i < PIECES; ++i) row.pieces[i] = stage.pieces[step][i][threadIdx.x];
    if constexpr (QUANTISED) row.scale_zero = stage.scale_zero[step][threadIdx.x];
    return row;
  }

 private:
  const Cache& cache;
  int sequence, head, first, end, tile, slot = 0;
  i64 row, upcoming;

  template <class Unit>
  INLINE static void copy(Unit& to, const void* from, bool present) {
    if constexpr (STAGES == 1) {
      to = present ? *static_cast<const Unit*>(from) : Unit{};
    } else {
      const u32 address = __cvta_generic_to_shared(&to), size = present ? sizeof(Unit) : 0;
      if constexpr (sizeof(Unit) == 16)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
      else
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(size),
                     "n"(sizeof(Unit))
                     : "memory");
    }
  }

  INLINE void issue(bool of_v) {
    if (tile >= first) {
      if (!of_v) {  // the page table is read a tile ahead
        row = upcoming + token(0);
        upcoming = cache.row(sequence, head, max(tile - 1, first) * TILE);
      }
      Stage& stage = reinterpret_cast<Stage*>(shared)[slot];
      const u8* from = (of_v ? cache.v : cache.k) + row * ROW_BYTES + threadIdx.x % 8 * (QUANTISED ? LANE_BYTES : 16);
      UNROLL for (int step = 0; step < 4; ++step) {
        const bool present = tile * TILE + token(step) < end;
        UNROLL for (int i = 0; i < PIECES; ++i)
          copy(stage.pieces[step][i][threadIdx.x], from + 4 * step * ROW_BYTES + i * (QUANTISED ? PIECE_BYTES : 128), present);
        if constexpr (QUANTISED)
          copy(stage.scale_zero[step][threadIdx.x], &cache.params[row + 4 * step].x + of_v, present);
      }
      tile -= of_v;
    }
    if constexpr (STAGES > 1) asm volatile("cp.async.commit_group;" ::: "memory");
    slot = slot + 1 == STAGES ? 0 : slot + 1;
  }
};

// x·y for two dimensions. A quantised cache rounds each product to T.
INLINE void add_products(u32 x, u32 y, float& low, float& high) {
  if constexpr (QUANTISED) {
    const u32 products = mul_pair(x, y);
    low = add_ftz(low, low_of(products));
    high = add_ftz(high, high_of(products));
  } else {
    low = fma_ftz(low_of(x), low_of(y), low);
    high = fma_ftz(high_of(x), high_of(y), high);
  }
}

INLINE float sum_over_lanes(float x, int from, int to) {
  UNROLL for (int distance = from; distance <= to; distance *= 2) x = add_ftz(x, __shfl_xor_sync(~0u, x, distance));
  return x;
}

extern "C" __global__ void __launch_bounds__(THREADS, HEADS * D <= 256 ? 4 : 2)
    decode_attention(const __grid_constant__ Problem problem, const __grid_constant__ Cache cache) {
  const int head = blockIdx.x * HEADS, part = blockIdx.y, sequence = blockIdx.z, warp = threadIdx.x / 32;
  const i64 first_head = i64(sequence) * problem.query_heads + head;
  const float c = problem.scale_log2;
  const Span span(problem, cache, sequence);

  if (problem.partial_o && (part >= span.parts || span.parts == 1)) {
    for (int i = threadIdx.x; i < HEADS * D; i += THREADS) {
      const i64 slot = (first_head + i / D) * problem.splits + part;
      problem.partial_o[slot * D + i % D] = 0.0f;
      if (i % D == 0) problem.partial_m[slot] = problem.partial_l[slot] = 0.0f;
    }
  }
  if (part >= span.parts) {
    for (int i = threadIdx.x; part == 0 && i < HEADS * D; i += THREADS) store(problem, first_head * D + i, 0.0f);
    return;
  }

  const int first = span.begin / TILE + part * span.each, last = min(first + span.each, ceil_div(span.end, TILE)) - 1;
  Loader loader(cache, sequence, head / (problem.query_heads / cache.kv_heads), first, last, span.end);
  u32 q[HEADS][DIMS / 2];
  float maximum[HEADS], total[HEADS] = {}, output[HEADS][DIMS] = {};
  UNROLL for (int h = 0; h < HEADS; ++h) {
    maximum[h] = MINUS_INFINITY;
    UNROLL for (int i = 0; i < DIMS / 2; ++i)
      q[h][i] = *reinterpret_cast<const u32*>(problem.q + (first_head + h) * D + dimension(2 * i));
  }

  _Pragma("unroll 1") for (int tile = last; tile >= first; --tile) {
    float score[HEADS][4] = {};
    const Stage& keys = loader.next(false);
    UNROLL for (int step = 0; step < 4; ++step) {
      const Row key = Loader::read(keys, step);
      UNROLL for (int i = 0; i < DIMS / 2; ++i) UNROLL for (int h = 0; h < HEADS; ++h)
        add_products(q[h][i], key.pair(i), score[h][step], score[h][step]);
      const int position = tile * TILE + Loader::token(step);
      UNROLL for (int h = 0; h < HEADS; ++h) {
        score[h][step] = sum_over_lanes(score[h][step], 1, 4);
        if (position < span.begin || position >= span.end) score[h][step] = add_ftz(score[h][step], MINUS_INFINITY);
      }
    }

    float rescale[HEADS];
    u32 weight[HEADS][4];
    UNROLL for (int h = 0; h < HEADS; ++h) {
      float top = maximum[h], added;
      UNROLL for (int step = 0; step < 4; ++step) top = fmaxf(top, score[h][step]);
      rescale[h] = rescale_factor(maximum[h], top, c);
      UNROLL for (int step = 0; step < 4; ++step) {
        const float p = top == MINUS_INFINITY ? 0.0f : ex2(fma_ftz(score[h][step], c, -mul_ftz(top, c)));
        added = step ? add_ftz(added, p) : p;
        weight[h][step] = pair_of(p, p);
      }
      total[h] = CFG_FUSED_SUM ? fma_ftz(total[h], rescale[h], added) : add_ftz(mul_ftz(total[h], rescale[h]), added);
      maximum[h] = top;
    }

    const Stage& values = loader.next(true);
    UNROLL for (int step = 0; step < 4; ++step) {
      const Row value = Loader::read(values, step);
      UNROLL for (int i = 0; i < DIMS / 2; ++i) UNROLL for (int h = 0; h < HEADS; ++h) {
        float &low = output[h][2 * i], &high = output[h][2 * i + 1];
        const u32 p = weight[h][step], v = value.pair(i);
        if (step > 0) {
          add_products(p, v, low, high);
        } else {  // the rescaling is fused with the first term
          low = fma_ftz(low, rescale[h], QUANTISED ? low_of(mul_pair(p, v)) : mul_ftz(low_of(p), low_of(v)));
          high = fma_ftz(high, rescale[h], QUANTISED ? high_of(mul_pair(p, v)) : mul_ftz(low_of(p), high_of(v)));
        }
      }
    }
  }

  // The merge: a warp's four rows as a tree, then the warps in order.
  Merge& merge = *reinterpret_cast<Merge*>(shared);
  auto block_maximum = [&](int h) {
    return fmaxf(fmaxf(merge.maximum[0][h], merge.maximum[1][h]), fmaxf(merge.maximum[2][h], merge.maximum[3][h]));
  };
  __syncthreads();
  UNROLL for (int h = 0; h < HEADS; ++h) {
    float top = fmaxf(maximum[h], __shfl_xor_sync(~0u, maximum[h], 8));
    top = fmaxf(top, __shfl_xor_sync(~0u, top, 16));
    if (threadIdx.x % 32 == 0) merge.maximum[warp][h] = top;
  }
  __syncthreads();
  UNROLL for (int h = 0; h < HEADS; ++h) {
    const float factor = rescale_factor(maximum[h], block_maximum(h), c);
    const float sum = sum_over_lanes(mul_ftz(total[h], factor), 8, 16);
    if (threadIdx.x % 32 == 0) merge.total[warp][h] = sum;
    UNROLL for (int i = 0; i < DIMS; ++i) {
      const float x = sum_over_lanes(mul_ftz(output[h][i], factor), 8, 16);
      if (threadIdx.x % 32 < 8) merge.output[warp][h][dimension(i)] = x;
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < HEADS * D; i += THREADS) {
    const int h = i / D, d = i % D;
    float x = 0.0f, sum = merge.total[0][h];
    UNROLL for (int w = 0; w < 4; ++w) x = add_ftz(x, merge.output[w][h][d]);
    UNROLL for (int w = 1; w < 4; ++w) sum = add_ftz(sum, merge.total[w][h]);
    if (span.parts == 1) {
      store(problem, first_head * D + i, mul_ftz(x, rcp(sum)));
    } else {
      const i64 slot = (first_head + h) * problem.splits + part;
      problem.partial_o[slot * D + d] = x;
      if (d == 0) problem.partial_m[slot] = block_maximum(h), problem.partial_l[slot] = sum;
    }
  }
}

struct State {
  float output, maximum, total;
};

// One pass over up to 32 parts. Lane i brings the maximum and total of part i; output_of(i) gives this thread's dimension.
template <class Output>
INLINE State merge_parts(int count, float maximum, float total, bool normalise, float c, Output output_of) {
  if (threadIdx.x % 32 >= count) maximum = MINUS_INFINITY;
  float top = maximum;
  UNROLL for (int distance = 16; distance; distance /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, distance));
  float weight = rescale_factor(maximum, top, c), sum = maximum == MINUS_INFINITY ? 0.0f : mul_ftz(weight, total);
  UNROLL for (int distance = 16; distance; distance /= 2) sum = add_ftz(sum, __shfl_xor_sync(~0u, sum, distance));
  if (normalise) weight = mul_ftz(weight, rcp(sum));
  if (maximum == MINUS_INFINITY) weight = 0.0f;
  float sums[4] = {};
  UNROLL for (int i = 0; i < 32; ++i)
    if (i < count) sums[i % 4] = fma_ftz(output_of(i), __shfl_sync(~0u, weight, i), sums[i % 4]);
  return {add_ftz(add_ftz(sums[0], sums[2]), add_ftz(sums[1], sums[3])), top, sum};
}

// The split-KV reduction: a block for each head, and a thread for each dimension.
extern "C" __global__ void __launch_bounds__(D)
    reduce_splits(const __grid_constant__ Problem problem, const __grid_constant__ Cache cache) {
  const int parts = Span(problem, cache, blockIdx.y).parts, lane = threadIdx.x % 32;
  if (parts < 2) return;
  const i64 head = i64(blockIdx.y) * problem.query_heads + blockIdx.x;
  auto pass = [&](int first, bool normalise) {
    const i64 slot = head * problem.splits + first;
    const int count = min(parts - first, 32), mine = min(lane, count - 1);
    return merge_parts(count, problem.partial_m[slot + mine], problem.partial_l[slot + mine], normalise, problem.scale_log2,
                       [&](int i) { return problem.partial_o[(slot + i) * D + threadIdx.x]; });
  };
  State whole;
  if (problem.splits <= 32) {
    whole = pass(0, true);
  } else {  // the launch's count decides this, not the sequence's own
    float outputs[4] = {}, maximum = MINUS_INFINITY, total = 0.0f;
    UNROLL for (int run = 0; run < 4; ++run) {
      if (32 * run >= parts) continue;
      const State merged = pass(32 * run, false);
      outputs[run] = merged.output;
      if (lane == run) maximum = merged.maximum, total = merged.total;
    }
    whole = merge_parts(ceil_div(parts, 32), maximum, total, true, problem.scale_log2, [&](int i) { return outputs[i % 4]; });
  }
  store(problem, head * D + threadIdx.x, whole.output);
}
