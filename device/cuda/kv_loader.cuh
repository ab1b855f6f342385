// A warp's pipeline of K and V, from the pages through shared memory to each lane's eighth of a row.
#pragma once
#include "kv_cache.cuh"

enum Method { SIMT, TABLES, MMA };
constexpr Method METHOD = CFG_METHOD;
constexpr int TILE = 64, WARP_TOKENS = TILE / 4, DIMS = D / 8;
constexpr int STAGES = __CUDA_ARCH__ >= 800 ? CFG_STAGES : 1;  // each holds a tile of K or of V; 1 means plain loads
constexpr int LANE_BYTES = ROW_BYTES / 8, PIECE_BYTES = LANE_BYTES % 16 == 0 ? 16 : LANE_BYTES % 8 == 0 ? 8 : 4;
constexpr int PIECES = LANE_BYTES / PIECE_BYTES, PIECE_WORDS = PIECE_BYTES / 4;

// A stage is one warp's tokens of a tile of K or of V as they lie in the page, and then their params.
constexpr int ROWS_BYTES = WARP_TOKENS * ROW_BYTES, PARAMS_BYTES = QUANTISED ? WARP_TOKENS * sizeof(uint2) : 0;
constexpr int STAGE_BYTES = ROWS_BYTES + PARAMS_BYTES;
static_assert(4 * STAGES * STAGE_BYTES <= CFG_SHARED_BYTES);

extern __shared__ __align__(16) u8 shared[];

// The compiler would work x out again for each tile, to save a register. It cannot see through a shuffle.
INLINE u32 kept(u32 x) { return __shfl_xor_sync(~0u, x, threadIdx.y); }

INLINE const u8* kept(const u8* x) { return reinterpret_cast<const u8*>(__shfl_xor_sync(~0u, u64(x), threadIdx.y)); }

template <class X>
INLINE X& in_shared(u32 address) { return *static_cast<X*>(__cvta_shared_to_generic(address)); }

// Each warp has a ring of stages.
INLINE u32 ring_address(int warp = threadIdx.x / 32) { return __cvta_generic_to_shared(shared) + warp * STAGES * STAGE_BYTES; }

// Hopper has two pipes for 16-bit arithmetic, and only one of them can pick a half of an operand. A half that is used
// many times is better COPIED, which opens both. The compiler leaves the second alone beside matrix instructions.
template <bool COPIED = QUANTISED && METHOD != MMA>
INLINE u32 half_twice(u32 pair, bool high) {
  if constexpr (COPIED) return pick_bytes(pair, 0, high ? 0x3232 : 0x1010);
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[high]));
  return pair;
}

using Piece = Run<u32, PIECE_WORDS>;

// A thread's share of one token of K or V.
struct Row {
  Piece pieces[PIECES];
  u32 scale_zero;

  INLINE u32 pair(int i) const {  // elements low_element(i) and high_element(i), as T
    constexpr int PAIRS_A_WORD = DIMS * 2 / LANE_BYTES;
    const u32 word = pieces[i / PAIRS_A_WORD / PIECE_WORDS].at[i / PAIRS_A_WORD % PIECE_WORDS];
    if constexpr (!QUANTISED) return word;
    else return fma_pair(code_pair(word, i % PAIRS_A_WORD), half_twice(scale_zero, false), half_twice(scale_zero, true));
  }
};

// Where a lane finds one column of one token in its warp's ring.
class Place {
 public:
  Place() = default;
  INLINE Place(int token, int column, bool of_v)
      : codes(kept(ring_address() + token * ROW_BYTES + column * COLUMN_BYTES)),
        params(kept(ring_address() + ROWS_BYTES + token * sizeof(uint2) + 4 * of_v)) {}

  // What lies so many tokens and columns further on.
  INLINE Row read(u32 stage, int tokens = 0, int columns = 0) const {
    Row row;
    const u32 from = codes + stage + tokens * ROW_BYTES + columns * COLUMN_BYTES;
    UNROLL for (int i = 0; i < PIECES; ++i) row.pieces[i] = in_shared<Piece>(from + i * (QUANTISED ? PIECE_BYTES : 128));
    if constexpr (QUANTISED) row.scale_zero = in_shared<u32>(params + stage + tokens * sizeof(uint2));
    return row;
  }

 private:
  static constexpr int COLUMN_BYTES = QUANTISED ? LANE_BYTES : 16;
  u32 codes, params;
};

// Gives K, then V, of each tile from the last to the first. Slots past the end arrive as zeros, scales included,
// so that nothing left in a page can reach the output.
class Loader {
 public:
  INLINE Loader(const Cache& cache, int sequence, int head, int first, int last, int end)
      : cache(cache), head(head), tiles_left(last - first + 1), present(end - last * TILE - threadIdx.x / 32 * WARP_TOKENS),
        entries(cache.entry(sequence, 0)), entry(in_register(last * TILE / cache.page_tokens)),
        in_page(last * TILE % cache.page_tokens / WARP_TOKENS + threadIdx.x / 32), page(entries[entry]) {
    UNROLL for (int i = 0; i < STAGES; ++i) issue(i % 2, i < 2);
  }

  // Waits for the oldest stage, and gives its offset in the ring.
  INLINE u32 oldest() const {
    if constexpr (STAGES > 1) asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    __syncwarp();
    return stage;
  }

  // Starts the next copy into the stage that has just been read.
  INLINE void refill(bool held_v) {
    __syncwarp();
    issue((held_v + STAGES) % 2, held_v + STAGES < 2);
  }

 private:
  const Cache& cache;
  const u32 head, lane = threadIdx.x % 32;
  const u32 to_rows = kept(ring_address() + 16 * lane), to_params = kept(ring_address() + ROWS_BYTES + 4 * lane);
  const u8 *const k = kept(cache.k + 16 * lane), *const v = kept(cache.v + 16 * lane);
  const u8* const params = kept(reinterpret_cast<const u8*>(cache.params) + 4 * lane);
  int tiles_left, present;  // `present` counts this warp's tokens from the tile's first to the end
  const int* const entries;
  int entry, in_page, page;
  u32 run, stage = 0;  // `run` and `in_page` count runs of WARP_TOKENS rows, of which 2^32 take 2 TiB

  template <class Unit>
  INLINE static void copy(u32 to, const u8* from, bool present) {
    if constexpr (STAGES == 1)
      in_shared<Unit>(to) = present ? *reinterpret_cast<const Unit*>(from) : Unit{};
    else if constexpr (sizeof(Unit) == 16)
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
    else
      asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(present ? 4 : 0) : "memory");
  }

  INLINE void copy_tokens(bool of_v, bool whole) {
    const u8* rows = (of_v ? v : k) + u64(run) * ROWS_BYTES;
    UNROLL for (int at = 0; at < ROWS_BYTES; at += 512)
      copy<uint4>(to_rows + stage + at, rows + at, whole || int(at + 16 * lane) / ROW_BYTES < present);
    if constexpr (QUANTISED) copy<u32>(to_params + stage, params + u64(run) * PARAMS_BYTES, whole || int(lane / 2) < present);
  }

  // Only the tile that is taken first can be ragged.
  INLINE void issue(bool of_v, bool may_be_ragged) {
    const u32 runs_a_page = u32(cache.page_tokens) / WARP_TOKENS;
    if (!of_v) run = (cache.clamped(page) * cache.kv_heads + head) * runs_a_page + in_page;
    if (tiles_left > 0) copy_tokens(of_v, !may_be_ragged);
    if (of_v) {
      --tiles_left, present = WARP_TOKENS;
    } else {  // the page table is read a tile ahead
      if ((in_page -= TILE / WARP_TOKENS) < 0) in_page += runs_a_page, --entry;
      if (tiles_left > 1) page = entries[entry];
    }
    if constexpr (STAGES > 1) asm volatile("cp.async.commit_group;" ::: "memory");
    stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
  }
};
