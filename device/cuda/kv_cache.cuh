// The paged KV cache, and arithmetic on pairs of the 16-bit type T. The launcher defines the CFG_ macros.
//
// K and V are each [pages, KV heads, page tokens, ROW_BYTES]; 4-bit codes are packed with even dimensions low.
// A quantised cache also has [pages, KV heads, page tokens, 4] of T: K's scale and zero, then V's.
#pragma once
#include "elements.cuh"

enum Format { SAME, U8, U4, FP8, FP4 };
constexpr Format FORMAT = CFG_KV_FORMAT;
constexpr bool QUANTISED = FORMAT != SAME, BFLOAT = CFG_BFLOAT;
constexpr int D = CFG_HEAD_SIZE, ROW_BYTES = FORMAT == SAME ? 2 * D : FORMAT == U8 || FORMAT == FP8 ? D : D / 2;

#if CFG_BFLOAT
using T = BF16;
#define PAIR "bf16x2"
#else
using T = F16;
#define PAIR "f16x2"
#endif

struct Cache {
  u8 *k, *v;
  uint2* params;
  const int* page_table;  // [sequences, table_width]
  int pages, kv_heads, page_tokens, table_width;

  INLINE const int* entry(int sequence, int position) const {
    return page_table + i64(sequence) * table_width + position / page_tokens;
  }

  // The host may not have checked the page table.
  INLINE u32 clamped(int page) const { return min(u32(page), u32(pages - 1)); }

  // The number of a token's row.
  INLINE i64 row(int sequence, int head, int position) const {
    return (u64(clamped(*entry(sequence, position))) * u32(kv_heads) + head) * u32(page_tokens) + position % page_tokens;
  }
};

// An instruction takes one immediate. Hiding the other constant keeps it in a register, instead of being
// moved there before every use. Nor can what comes of it be moved to a uniform register, which waits for it.
// Blocks are one thread high.
INLINE u32 in_register(u32 constant) { return constant + threadIdx.y; }

// `__byte_perm`, which the compiler neither rewrites nor masks. The nibbles of the selector must be below 8.
INLINE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(low), "r"(high), "r"(selector));
  return d;
}

INLINE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 d;
  asm("fma.rn." PAIR " %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

INLINE u32 mul_pair(u32 a, u32 b) { return fma_pair(a, b, 0x80008000); }  // adding -0 changes nothing
INLINE u32 twice(u32 half) { return __byte_perm(half, 0, 0x1010); }

INLINE float low_of(u32 pair) { return T::widen(pair); }
INLINE float high_of(u32 pair) { return T::widen(pair >> 16); }

INLINE u32 pair_of(float low, float high) {
#if __CUDA_ARCH__ >= 800
  return BFLOAT ? to_bf16x2(low, high) : to_f16x2(low, high);
#else
  u16 halves[2];
  asm("cvt.rn.f16.f32 %0, %2; cvt.rn.f16.f32 %1, %3;" : "=h"(halves[0]), "=h"(halves[1]) : "f"(low), "f"(high));
  return halves[0] | u32(halves[1]) << 16;
#endif
}

// Which elements share a pair: neighbours, or else those that lie 16 bits apart in a word of 4-bit codes.
constexpr bool APART = FORMAT == U4 || FORMAT == FP4 && BFLOAT;
__device__ constexpr int low_element(int pair) { return APART ? pair / 4 * 8 + pair % 4 : 2 * pair; }
__device__ constexpr int high_element(int pair) { return low_element(pair) + (APART ? 4 : 1); }
__device__ constexpr int pair_with(int element) { return APART ? element / 8 * 4 + element % 4 : element / 2; }
__device__ constexpr bool is_high(int element) { return APART ? element / 4 % 2 : element % 2; }

// The exact values of pair i of a word's codes.
INLINE u32 code_pair(u32 word, int i) {
  constexpr u32 ONE = BFLOAT ? 0x3F803F80 : 0x3C003C00;
  constexpr int FRACTION_BITS = BFLOAT ? 7 : 10, BIAS = BFLOAT ? 127 : 15;
  if constexpr (FORMAT == U8 && BFLOAT) {  // bf16 has no room for eight bits beside a fixed exponent
    auto value = [&](int byte) { return add_ftz(__uint_as_float(__byte_perm(word, 0x4B000000, 0x7440 + byte)), -8388608.0f); };
    return __byte_perm(__float_as_uint(value(2 * i)), __float_as_uint(value(2 * i + 1)), 0x7632);
  } else if constexpr (FORMAT == U8) {
    return fma_pair(__byte_perm(word, in_register(0x64006400), 0x5150 + 0x0202 * i), ONE, 0xE400E400);  // 1024 off
  } else if constexpr (FORMAT == FP8) {
    // The fields move into T's, and a power of two mends the bias. The NaN code would read as 480.
    const u32 both = __byte_perm(word, 0, 0x1404 + 0x2020 * i), magnitude = both & 0x7F007F00;
#if __CUDA_ARCH__ >= 890 && !CFG_BFLOAT && !CFG_SOFTWARE_FP8
    u32 converted;
    u16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));  // a shift would cost an instruction
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(converted) : "h"(halves[i]));
    return converted;
#endif
    const u32 nan = ((magnitude + 0x01000100) >> 15 & 0x00010001) * 0x7FFF;
    return mul_pair(both & 0x80008000 | magnitude >> (11 - FRACTION_BITS) | nan, twice(2 * BIAS - 7 << FRACTION_BITS));
  } else if constexpr (FORMAT == FP4 && !BFLOAT) {  // each value has a low byte of zero, so one lookup gives four
    const u32 unsigned_codes = i < 2 ? word & 0x77777777 : pick_bytes(word & 0x77777777, 0, 0x4432);
    const u32 magnitudes = pick_bytes(in_register(0x3E3C3800), 0x46444240, unsigned_codes);
    const u32 signs = __byte_perm(word << 4, word, 0x5140 + i / 2 * 0x2222) & 0x80808080;
    return __byte_perm(magnitudes | signs, 0, 0x1404 + i % 2 * 0x2020);
  } else if constexpr (FORMAT == U4) {  // the code goes where a power of two has its units, which f16 has room for twice
    const bool upper = !BFLOAT && i % 2;
    const u32 base = BFLOAT ? 0x43004300 : upper ? 0x54005400 : 0x64006400;
    return fma_pair(word >> 4 * (i - upper) & (upper ? 0x00F000F0 : 0x000F000F) | in_register(base), ONE, base | 0x80008000);
  } else {
    const u32 both = word >> 4 * i;
    return mul_pair((both & 0x00080008) << 12 | (both & 0x00070007) << (FRACTION_BITS - 1), twice(2 * BIAS - 1 << FRACTION_BITS));
  }
}
