// SIMT decode attention: a block takes HEADS query heads of one sequence over one run of 64-token tiles.
//
// Lane 8r + j of warp w takes tokens 16w + 4n + r of each tile, and an eighth of the head. So each head has 16
// streams with an online softmax of their own, which meet only in the merge. A warp copies just the tokens that
// it will use itself, and the main loop needs no barrier.
//
// A row's eight lanes share out its scores as they add them up: lane j is left with step j % 4, and with half of
// the heads if j / 4 can tell two halves apart. Each lane counts steps and heads from its own on, so that all
// trade the same registers.
#include "kv_cache.cuh"

constexpr int HEADS = CFG_HEADS, THREADS = 128, TILE = 64, DIMS = D / 8;
constexpr int STAGES = __CUDA_ARCH__ >= 800 ? CFG_STAGES : 1;  // each holds a tile of K or of V; 1 means plain loads
constexpr int LANE_BYTES = ROW_BYTES / 8, PIECE_BYTES = LANE_BYTES % 16 == 0 ? 16 : LANE_BYTES % 8 == 0 ? 8 : 4;
constexpr int OWN_HEADS = HEADS % 2 ? HEADS : HEADS / 2, WARP_TOKENS = TILE / 4;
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

// The head that this lane keeps in its register h.
INLINE int head_in(int h) { return OWN_HEADS < HEADS && threadIdx.x & 4 ? h ^ OWN_HEADS : h; }

using Piece = Run<u32, PIECE_WORDS>;

// A thread's share of one token of K or V.
struct Row {
  Piece pieces[PIECES];
  u32 scale_zero;

  INLINE u32 pair(int i) const {  // elements low_element(i) and high_element(i), as T
    constexpr int PAIRS_A_WORD = DIMS * 2 / LANE_BYTES;
    const u32 word = pieces[i / PAIRS_A_WORD / PIECE_WORDS].at[i / PAIRS_A_WORD % PIECE_WORDS];
    if constexpr (!QUANTISED) return word;
    else return fma_pair(code_pair(word, i % PAIRS_A_WORD), low_twice(scale_zero), high_twice(scale_zero));
  }
};

// One warp's tokens of a tile of K or of V, as they lie in the page.
struct alignas(16) Stage {
  u8 rows[WARP_TOKENS * ROW_BYTES];
  u32 scale_zero[QUANTISED ? WARP_TOKENS : 4];

  INLINE Row read(int step) const {
    const int token = 4 * step + threadIdx.x % 32 / 8;
    const u8* from = rows + token * ROW_BYTES + threadIdx.x % 8 * (QUANTISED ? LANE_BYTES : 16);
    Row row;
    UNROLL for (int i = 0; i < PIECES; ++i) row.pieces[i] = *reinterpret_cast<const Piece*>(from + i * (QUANTISED ? PIECE_BYTES : 128));
    if constexpr (QUANTISED) row.scale_zero = scale_zero[token];
    return row;
  }
};

struct Merge {
  float maximum[4][HEADS], total[4][HEADS], output[4][HEADS][D];
};
static_assert(4 * STAGES * sizeof(Stage) <= CFG_SHARED_BYTES && sizeof(Merge) <= CFG_SHARED_BYTES);

extern __shared__ __align__(16) u8 shared[];

// Gives K, then V, of each tile from the last to the first. Slots past the end arrive as zeros, scales included,
// so that nothing left in a page can reach the output.
class Loader {
 public:
  INLINE Loader(const Cache& cache, int sequence, int head, int first, int last, int end, int warp)
      : cache(cache), head(head), warp(warp), tiles_left(last - first + 1), present(end - last * TILE - warp * WARP_TOKENS),
        entry(cache.entry(sequence, last * TILE) + in_register(0)), in_page(last * TILE % cache.page_tokens), page(*entry),
        ring(reinterpret_cast<Stage*>(shared) + warp * STAGES) {
    UNROLL for (int i = 0; i < STAGES - 1; ++i) issue(i % 2, i < 2);
  }

  INLINE const Stage& next(bool of_v) {
    __syncwarp();  // every lane has read the stage that is now overwritten
    issue((of_v + STAGES - 1) % 2, of_v + STAGES - 1 < 2);
    if constexpr (STAGES > 1) asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    __syncwarp();
    return ring[slot];  // the oldest
  }

 private:
  const Cache& cache;
  int head, warp, tiles_left, present, slot = 0;  // `present` counts this warp's tokens from the tile's first to the end
  const int* entry;
  int in_page, page;
  Stage* ring;
  i64 row;

  template <class Unit>
  INLINE static void copy(void* to, const void* from, bool present) {
    if constexpr (STAGES == 1) {
      *static_cast<Unit*>(to) = present ? *static_cast<const Unit*>(from) : Unit{};
    } else {
      const u32 address = __cvta_generic_to_shared(to), size = present ? sizeof(Unit) : 0;
      if constexpr (sizeof(Unit) == 16)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
      else
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
    }
  }

  INLINE void copy_tokens(bool of_v, int count) {
    const int lane = threadIdx.x % 32;
    Stage& stage = ring[slot];
    const u8* from = (of_v ? cache.v : cache.k) + row * ROW_BYTES + 16 * lane;
    UNROLL for (int at = 0; at < sizeof(stage.rows); at += 512)
      copy<uint4>(stage.rows + at + 16 * lane, from + at, count == WARP_TOKENS || at + 16 * lane < count * ROW_BYTES);
    if (QUANTISED && lane < WARP_TOKENS)
      copy<u32>(stage.scale_zero + lane, &cache.params[row + lane].x + of_v, count == WARP_TOKENS || lane < count);
  }

  // Only the tile that is taken first can be ragged.
  INLINE void issue(bool of_v, bool may_be_ragged) {
    if (tiles_left > 0) {
      if (!of_v) row = cache.row_of(page, head, in_page + warp * WARP_TOKENS);
      if (!may_be_ragged || present >= WARP_TOKENS) copy_tokens(of_v, WARP_TOKENS);
      else copy_tokens(of_v, present);
      if (of_v) {
        --tiles_left, present = WARP_TOKENS;
      } else if (tiles_left > 1 && (in_page -= TILE) < 0) {  // the page table is read a tile ahead
        in_page = cache.page_tokens - TILE, page = *--entry;
      }
    }
    if constexpr (STAGES > 1) asm volatile("cp.async.commit_group;" ::: "memory");
    slot = slot + 1 == STAGES ? 0 : slot + 1;
  }
};

// Element i of the pairs that hold a lane's dimensions.
INLINE float element_of(const u32 (&pairs)[DIMS / 2], int i) {
  return is_high(i) ? high_of(pairs[pair_with(i)]) : low_of(pairs[pair_with(i)]);
}

// x·y for each of a lane's dimensions. A quantised cache rounds each product to T.
struct Products {
  u32 x[DIMS / 2], y[DIMS / 2];

  INLINE void set(int i, u32 of_x, u32 of_y) { x[i] = QUANTISED ? mul_pair(of_x, of_y) : of_x, y[i] = of_y; }
  INLINE float at(int i) const { return QUANTISED ? element_of(x, i) : mul_ftz(element_of(x, i), element_of(y, i)); }
  INLINE float added(int i, float total) const {
    return QUANTISED ? add_ftz(total, at(i)) : fma_ftz(element_of(x, i), element_of(y, i), total);
  }
};

INLINE float sum_over_lanes(float x, int from, int to) {
  UNROLL for (int distance = from; distance <= to; distance *= 2) x = add_ftz(x, __shfl_xor_sync(~0u, x, distance));
  return x;
}

extern "C" __global__ void __launch_bounds__(THREADS, HEADS * D <= 256 ? 4 : 2)
    decode_attention(const __grid_constant__ Problem problem, const __grid_constant__ Cache cache) {
  const int head = blockIdx.x * HEADS, part = blockIdx.y, sequence = blockIdx.z;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler it is uniform
  const i64 first_head = i64(sequence) * problem.query_heads + head;
  const float c = problem.scale_log2;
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

  const int first = span.begin / TILE + part * span.each, last = min(first + span.each, ceil_div(span.end, TILE)) - 1;
  Loader loader(cache, sequence, head / (problem.query_heads / cache.kv_heads), first, last, span.end, warp);
  u32 q[HEADS][DIMS / 2];
  float maximum[HEADS], total[HEADS] = {}, output[HEADS][DIMS] = {};
  UNROLL for (int h = 0; h < HEADS; ++h) {
    maximum[h] = MINUS_INFINITY;
    const u32* from = reinterpret_cast<const u32*>(problem.q + (first_head + head_in(h)) * D);
    UNROLL for (int i = 0; i < DIMS / 2; ++i) {
      const int low = low_element(i), high = high_element(i);
      q[h][i] = __byte_perm(from[dimension(low) / 2], from[dimension(high) / 2], in_register(0x5410 + low % 2 * 0x22 + high % 2 * 0x2200));
    }
  }

  // Products of f16 cannot underflow. So the +0 from which a score starts may as well be added last, with the mask.
  constexpr bool ZERO_LAST = QUANTISED && !BFLOAT;
  const int own_step = threadIdx.x % 4, own_token = warp * WARP_TOKENS + 4 * own_step + threadIdx.x % 32 / 8;
  _Pragma("unroll 1") for (int tile = last; tile >= first; --tile) {
    const int position = tile * TILE + own_token;
    float score[HEADS][4];
    const Stage& keys = loader.next(false);
    UNROLL for (int step = 0; step < 4; ++step) {
      const Row key = keys.read(step ^ own_step);
      UNROLL for (int h = 0; h < HEADS; ++h) {
        Products products;
        UNROLL for (int i = 0; i < DIMS / 2; ++i) products.set(i, q[h][i], key.pair(i));
        score[h][step] = ZERO_LAST ? products.at(0) : products.added(0, 0.0f);
        UNROLL for (int i = 1; i < DIMS; ++i) score[h][step] = products.added(i, score[h][step]);
      }
    }
    auto add_across = [](float kept, float given, int distance) { return add_ftz(kept, __shfl_xor_sync(~0u, given, distance)); };
    UNROLL for (int h = 0; h < HEADS; ++h)
      score[h][0] = add_across(add_across(score[h][0], score[h][1], 1), add_across(score[h][2], score[h][3], 1), 2);

    const float mask = position < span.begin || position >= span.end ? MINUS_INFINITY : ZERO_LAST ? 0.0f : -0.0f;
    float rescale[HEADS];
    u32 weights[HEADS][2];  // of steps 0 and 1, and of steps 2 and 3
    UNROLL for (int h = 0; h < OWN_HEADS; ++h) {
      const float s = add_ftz(add_across(score[h][0], score[(h + OWN_HEADS) % HEADS][0], 4), mask);
      float top = fmaxf(maximum[h], s), p[4];
      UNROLL for (int distance = 1; distance < 4; distance *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, distance));
      rescale[h] = rescale_factor(maximum[h], top, c);
      const float own = top == MINUS_INFINITY ? 0.0f : ex2(fma_ftz(s, c, -mul_ftz(top, c)));
      UNROLL for (int step = 0; step < 4; ++step) p[step] = __shfl_sync(~0u, own, step, 4);
      const float added = add_ftz(add_ftz(add_ftz(p[0], p[1]), p[2]), p[3]);
      total[h] = CFG_FUSED_SUM ? fma_ftz(total[h], rescale[h], added) : add_ftz(mul_ftz(total[h], rescale[h]), added);
      maximum[h] = top, weights[h][0] = pair_of(p[0], p[1]), weights[h][1] = pair_of(p[2], p[3]);
    }
    UNROLL for (int h = OWN_HEADS; h < HEADS; ++h) {
      rescale[h] = __shfl_xor_sync(~0u, rescale[h - OWN_HEADS], 4);
      UNROLL for (int i = 0; i < 2; ++i) weights[h][i] = __shfl_xor_sync(~0u, weights[h - OWN_HEADS][i], 4);
    }

    const Stage& values = loader.next(true);
    UNROLL for (int step = 0; step < 4; ++step) {
      const Row value = values.read(step);
      UNROLL for (int h = 0; h < HEADS; ++h) {
        Products products;
        const u32 p = step % 2 ? high_twice(weights[h][step / 2]) : low_twice(weights[h][step / 2]);
        UNROLL for (int i = 0; i < DIMS / 2; ++i) products.set(i, p, value.pair(i));
        UNROLL for (int i = 0; i < DIMS; ++i)  // the rescaling is fused with the first term
          output[h][i] = step ? products.added(i, output[h][i]) : fma_ftz(output[h][i], rescale[h], products.at(i));
      }
    }
  }
  UNROLL for (int h = OWN_HEADS; h < HEADS; ++h)
    maximum[h] = __shfl_xor_sync(~0u, maximum[h - OWN_HEADS], 4), total[h] = __shfl_xor_sync(~0u, total[h - OWN_HEADS], 4);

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
    const float factor = rescale_factor(maximum[h], block_maximum(head_in(h)), c);
    const float sum = sum_over_lanes(mul_ftz(total[h], factor), 8, 16);
    if (threadIdx.x % 32 == 0) merge.total[warp][h] = sum;
    UNROLL for (int i = 0; i < DIMS; ++i) {
      const float x = sum_over_lanes(mul_ftz(output[h][i], factor), 8, 16);
      if (threadIdx.x % 32 < 8) merge.output[warp][head_in(h)][dimension(i)] = x;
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
