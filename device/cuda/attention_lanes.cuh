// How a warp shares out its tokens of a tile: row r of lanes takes tokens 4n + r, and column j an eighth of the head.
//
// A row's eight lanes also share out its scores: column j owns step j % 4, and half of the heads if j / 4 can tell
// two halves apart.
#pragma once
#include "kv_loader.cuh"

constexpr int HEADS = CFG_HEADS, OWN_HEADS = HEADS % 2 ? HEADS : HEADS / 2;

// A stream's values in the lane's own heads.
using OwnFloats = float[OWN_HEADS];
using OwnWeights = u32[OWN_HEADS][2];  // of steps 0 and 1, and of steps 2 and 3

INLINE int dimension(int column, int element) {
  return QUANTISED ? column * DIMS + element : element / 8 * 64 + column * 8 + element % 8;
}

// The head in register h of a lane that counts heads from its own half on, so that all trade the same registers.
INLINE int head_in(int h, bool second_half) { return OWN_HEADS < HEADS && second_half ? h ^ OWN_HEADS : h; }

// The elements of a head's query that meet `Row::pair(i)` in this column.
INLINE u32 query_pair(const u16* q, int column, int i) {
  const u32* words = reinterpret_cast<const u32*>(q);
  const int low = low_element(i), high = high_element(i);
  return pick_bytes(words[dimension(column, low) / 2], words[dimension(column, high) / 2],
                    in_register(0x5410 + low % 2 * 0x22 + high % 2 * 0x2200));
}

INLINE float add_across(float kept, float given, int distance) { return add_ftz(kept, __shfl_xor_sync(~0u, given, distance)); }

// x of the lane whose number has the BITS of `lane`, and the other bits of this one's.
template <int BITS>
INLINE u32 from_lane(u32 x, int lane) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, %2, -1;" : "+r"(x) : "r"(lane), "n"((31 ^ BITS) << 8 | 31));
  return x;
}

template <int BITS>
INLINE float from_lane(float x, int lane) { return __uint_as_float(from_lane<BITS>(__float_as_uint(x), lane)); }

// Neighbours in a row lie NEXT_COLUMN lanes apart, and those in a column NEXT_ROW.
template <int NEXT_COLUMN, int NEXT_ROW>
struct Lanes {
  INLINE static int column() { return threadIdx.x / NEXT_COLUMN % 8; }
  INLINE static int row() { return threadIdx.x / NEXT_ROW % 4; }
  INLINE static int token(int step) { return 4 * step + row(); }

  // Of head h, from register h % OWN_HEADS of the half that owns it.
  template <class X>
  INLINE static X from_owner(X x, int h) { return OWN_HEADS == HEADS ? x : from_lane<4 * NEXT_COLUMN>(x, h / OWN_HEADS * 4 * NEXT_COLUMN); }

  INLINE static float from_step(float x, int step) { return from_lane<3 * NEXT_COLUMN>(x, step * NEXT_COLUMN); }
  INLINE static float maximum_of_steps(float x) { return maximum_of_four(x, NEXT_COLUMN); }
  INLINE static float maximum_of_rows(float x) { return maximum_of_four(x, NEXT_ROW); }
  INLINE static float sum_of_rows(float x) {
    x = add_across(x, x, NEXT_ROW);
    return add_across(x, x, 2 * NEXT_ROW);
  }

 private:
  INLINE static float maximum_of_four(float x, int distance) {
    x = fmaxf(x, __shfl_xor_sync(~0u, x, distance));
    return fmaxf(x, __shfl_xor_sync(~0u, x, 2 * distance));
  }
};
