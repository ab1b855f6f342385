// Decode attention: a block takes HEADS query heads of one sequence over one run of 64-token tiles.
//
// Row r of warp w takes tokens 16w + 4n + r of each tile. So each head has 16 streams with an online softmax of
// their own, which meet only in the merge. A warp copies just the tokens that it will use itself, and the main loop
// needs no barrier.
#include "attention_mma.cuh"
#include "attention_outputs.cuh"
#include "attention_tables.cuh"

constexpr int THREADS = 128;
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

struct Merge {
  float maximum[4][HEADS], total[4][HEADS], output[4][HEADS][D];

  // Whether this thread's share of the outputs has NaN, or one so small that their sum could be flushed to -0. Only
  // then does the sign of a zero count, since the sum starts from +0.
  INLINE bool in_doubt() const {
    bool found = false;
    for (int i = threadIdx.x; i < 4 * HEADS * D; i += THREADS) {
      const float x = output[i / D / HEADS][i / D % HEADS][i % D];
      found |= x != 0.0f && !(fabsf(x) >= 0x1p-100f);
    }
    return found;
  }
};
static_assert(sizeof(Merge) <= CFG_SHARED_BYTES);

// The block's part of the sequence. It stores nothing and returns false if the Math may have changed a bit.
template <class Math, class Outputs>
INLINE bool attend(const Problem& problem, const Cache& cache, const Span& span, i64 first_head) {
  const int head = blockIdx.x * HEADS, part = blockIdx.y, sequence = blockIdx.z;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler it is uniform
  const float c = problem.scale_log2;
  const int first = span.begin / TILE + part * span.each, last = min(first + span.each, ceil_div(span.end, TILE)) - 1;
  Loader loader(cache, sequence, head / (problem.query_heads / cache.kv_heads), first, last, span.end);
  const Math math(problem.q + first_head * D);
  Outputs outputs;
  float maximum[OWN_HEADS], total[OWN_HEADS] = {};
  UNROLL for (int h = 0; h < OWN_HEADS; ++h) maximum[h] = MINUS_INFINITY;

  u32 past_begin = kept(last * TILE + warp * WARP_TOKENS + Math::token(Math::column() % 4) - span.begin);  // of the lane's own token
  float nan_if_seen = 0.0f;  // the softmax would drop some scores that are NaN
  _Pragma("unroll 1") for (int tile = last; tile >= first; --tile, past_begin -= TILE) {
    const float mask = past_begin >= span.end - span.begin ? MINUS_INFINITY : Math::ZERO_LAST ? 0.0f : -0.0f;
    OwnFloats scores, rescale;
    OwnWeights weights;
    math.score(loader.oldest(), scores);
    loader.refill(false);
    UNROLL for (int h = 0; h < OWN_HEADS; ++h) {
      const float s = add_ftz(scores[h], mask), top = Math::maximum_of_steps(fmaxf(maximum[h], s));
      nan_if_seen = fma_ftz(scores[h], 0.0f, nan_if_seen);
      rescale[h] = rescale_factor(maximum[h], top, c);
      const float own = top == MINUS_INFINITY ? 0.0f : ex2(fma_ftz(s, c, -mul_ftz(top, c)));
      float p[4];
      UNROLL for (int step = 0; step < 4; ++step) p[step] = Math::from_step(own, step);
      const float added = add_ftz(add_ftz(add_ftz(p[0], p[1]), p[2]), p[3]);
      total[h] = CFG_FUSED_SUM ? fma_ftz(total[h], rescale[h], added) : add_ftz(mul_ftz(total[h], rescale[h]), added);
      maximum[h] = top, weights[h][0] = pair_of(p[0], p[1]), weights[h][1] = pair_of(p[2], p[3]);
    }
    outputs.add(math, loader.oldest(), rescale, weights);
    loader.refill(true);
  }

  // The merge: a warp's four rows as a tree, then the warps in order.
  Merge& merge = *reinterpret_cast<Merge*>(shared);
  auto block_maximum = [&](int h) {
    return fmaxf(fmaxf(merge.maximum[0][h], merge.maximum[1][h]), fmaxf(merge.maximum[2][h], merge.maximum[3][h]));
  };
  const int own_head = head_in(0, Math::column() / 4);
  const bool writes = Math::row() == 0 && Math::column() % (OWN_HEADS < HEADS ? 4 : 8) == 0;
  __syncthreads();
  UNROLL for (int h = 0; h < OWN_HEADS; ++h) {
    const float top = Math::maximum_of_rows(maximum[h]);
    if (writes) merge.maximum[warp][own_head + h] = top;
  }
  __syncthreads();
  OwnFloats factors;
  UNROLL for (int h = 0; h < OWN_HEADS; ++h) {
    factors[h] = rescale_factor(maximum[h], block_maximum(own_head + h), c);
    const float sum = Math::sum_of_rows(mul_ftz(total[h], factors[h]));
    if (writes) merge.total[warp][own_head + h] = sum;
  }
  outputs.sum_rows(factors, merge.output[warp]);
  __syncthreads();
  if (!Math::ALWAYS_EXACT && __syncthreads_or(nan_if_seen != 0.0f || merge.in_doubt())) return false;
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
  return true;
}

extern "C" __global__ void __launch_bounds__(THREADS, HEADS * D <= 256 ? 4 : 2)
    decode_attention(const __grid_constant__ Problem problem, const __grid_constant__ Cache cache) {
  const int part = blockIdx.y, sequence = blockIdx.z;
  const i64 first_head = i64(sequence) * problem.query_heads + blockIdx.x * HEADS;
  await_earlier_launch();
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
  if constexpr (METHOD == TABLES) attend<Simt, LookedUpOutputs>(problem, cache, span, first_head);
  else if (METHOD == SIMT || !attend<Mma, MultipliedOutputs<Mma>>(problem, cache, span, first_head))
    attend<Simt, MultipliedOutputs<Simt>>(problem, cache, span, first_head);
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
  await_earlier_launch();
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
