// MXFP8, MXFP4 and NVFP4 codes, with their scales in tiles of 128×4. The launcher defines the CFG_ macros.
//
// A tile of scales is 32 lines of 16 bytes, and line i holds four scales each of rows i, i + 32, i + 64 and i + 96.
// A thread takes SPAN neighbours in each row of one line. A thread block takes LINES lines in a row of tiles, and
// gathers their scales in shared memory, so that it stores whole sectors.
#include "elements.cuh"

enum Rule { FLOOR, CEIL, EVEN, RCEIL, NVFP4 };
enum Codes { FP8_E4M3, FP8_E5M2, FP4_E2M1 };

constexpr Rule RULE = CFG_RULE;
constexpr Codes CODES = CFG_CODES;
constexpr int THREADS = 128, LINES = 4, SPAN = 16;  // with a SPAN of 8, NVFP4 is a fifth slower

#if CFG_BFLOAT
using In = BF16;
#define PAIR "bf16x2"
#else
using In = F16;
#define PAIR "f16x2"
#endif

constexpr int GROUP = RULE == NVFP4 ? 16 : 32;  // elements that share a scale
constexpr int CODES_A_BYTE = CODES == FP4_E2M1 ? 2 : 1, CODE_WORDS = SPAN / CODES_A_BYTE / 4;
constexpr int ACROSS = THREADS / LINES, TILES = ACROSS * SPAN / (4 * GROUP);  // of a thread block
static_assert(32 % LINES == 0 && THREADS % 32 == 0 && ACROSS * SPAN % (4 * GROUP) == 0);

struct Problem {
  const u16* x;
  u8* out;
  uint4* scale_lines;
  const float* tensor_scale_at;  // if null, tensor_scale holds it
  i64 x_row, out_row;            // strides, in elements and in bytes
  int m, n, blocks_across;
  int aligned;  // whether vectors can reach every row of x and out
  float tensor_scale;
};

struct Scale {
  u32 code;
  float factor;  // of its elements
};

// Unlike the arithmetic of numerics.cuh, these two keep subnormals.

INLINE float mul_rn(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE float div_rn(float a, float b) {
  asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

INLINE u32 min_bf16x2(u32 a, u32 b) {  // passes over NaN
  asm("min.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// The larger magnitudes of two pairs of inputs, or NaN. The signs mean nothing.
INLINE u32 larger(u32 a, u32 b) {
  asm("max.NaN.xorsign.abs." PAIR " %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// The largest magnitude of the group that this lane and its neighbours hold.
INLINE float top_of(const u32 (&pairs)[SPAN / 2]) {
  u32 top = pairs[0];
  UNROLL for (int i = 1; i < SPAN / 2; ++i) top = larger(top, pairs[i]);
  UNROLL for (int distance = 1; distance < GROUP / SPAN; distance *= 2) top = larger(top, __shfl_xor_sync(~0u, top, distance));
  return In::widen(larger(top, top >> 16) & 0x7FFF);
}

// Each MX rule is a threshold on the fraction of top, past which the exponent goes up by one. For RCEIL that is the
// largest code's fraction: a 16-bit top is never so close above it that the float32 logarithm would hide the excess.
INLINE Scale mx_scale(float top) {
  constexpr u32 FRACTION = 0x7FFFFF, INFINITE = 0x7F800000;
  constexpr int FRACTION_BITS = CODES == FP8_E4M3 ? 3 : CODES == FP8_E5M2 ? 2 : 1;
  constexpr int LARGEST_EXPONENT = CODES == FP8_E4M3 ? 8 : CODES == FP8_E5M2 ? 15 : 2;
  constexpr u32 LARGEST_FRACTION = CODES == FP4_E2M1 ? 0x400000 : 0x600000;
  constexpr u32 ADDED = RULE == FLOOR ? 0 : RULE == CEIL ? FRACTION : RULE == EVEN ? 1 << (22 - FRACTION_BITS) : FRACTION - LARGEST_FRACTION;

  const u32 bits = __float_as_uint(top), code = max(int((bits + ADDED) >> 23) - LARGEST_EXPONENT, 0);
  Scale scale = {code, __uint_as_float((254 - max(code, 1u)) << 23)};
  if (RULE == RCEIL && code == 0) scale.factor = 1.0f;
  if (RULE == RCEIL && bits == INFINITE) scale = {254, 0x1p-127f};
  if (bits > INFINITE) scale = {255, RULE == RCEIL ? top : 0.0f};
  return scale;
}

INLINE Scale nvfp4_scale(float top, float tensor_scale, float its_inverse) {
  const float quotient = div_rn(div_rn(top, 6.0f), tensor_scale);
  const u16 code = E4M3::narrow(quotient < 0x1p-6f ? 0x1p-6f : quotient);
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(code));
  return {code, div_rn(its_inverse, F16::widen(halves))};
}

INLINE float2 products(u32 pair, float factor) {
  const float high = CFG_BFLOAT ? __uint_as_float(pair & 0xFFFF0000) : In::widen(pair >> 16);
  return {mul_rn(In::widen(pair), factor), mul_rn(high, factor)};
}

INLINE u32 four_fp8_codes(const u32* pairs, float factor) {
  u16 codes[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    const float2 x = products(pairs[i], factor);
    if (CODES == FP8_E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes[i]) : "f"(x.y), "f"(x.x));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes[i]) : "f"(x.y), "f"(x.x));
  }
  u32 word;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(codes[0]), "h"(codes[1]));
  return word;
}

// A pair of bf16 values that round to the same e2m1 codes as the float32 products do.
INLINE u32 bf16_products(u32 pair, float factor) {
  if (CFG_BFLOAT && RULE != NVFP4) {  // a power of two is exact, but far below the least code
    return fma_bf16x2(pair, __byte_perm(__float_as_uint(factor), 0, 0x3232), 0x80008000);
  }
  // Rounding to odd keeps a value on its side of every tie.
  const float2 x = products(pair, factor);
  const u32 low = __float_as_uint(x.x), high = __float_as_uint(x.y);
  return __byte_perm(low, high, 0x7632) | __vminu2(__byte_perm(low, high, 0x5410), 0x00010001);
}

// The code of a magnitude a is min(2a, a + 2, a/2 + 4, 7), rounded to even. From 128 on, bf16 counts in ones, so
// adding 128 does that rounding and leaves the code in the low byte. NaN gives 7.
INLINE u32 e2m1_magnitudes(u32 pair) {
  u32 a;
  asm("abs.bf16x2 %0, %1;" : "=r"(a) : "r"(pair));
  const u32 below_2 = fma_bf16x2(a, 0x40004000, 0x43004300);
  const u32 below_4 = fma_bf16x2(a, 0x3F803F80, 0x43024302);
  const u32 above_4 = fma_bf16x2(a, 0x3F003F00, 0x43044304);
  return min_bf16x2(min_bf16x2(below_2, below_4), min_bf16x2(above_4, 0x43074307));
}

INLINE u32 eight_e2m1_codes(const u32* pairs, float factor) {
  u32 fours[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    const u32 first = bf16_products(pairs[2 * i], factor), second = bf16_products(pairs[2 * i + 1], factor);
    const u32 signs = __byte_perm(first, second, 0x7531) >> 4 & 0x08080808;
    const u32 one_a_byte = __byte_perm(e2m1_magnitudes(first), e2m1_magnitudes(second), 0x6420) | signs;
    fours[i] = one_a_byte + (one_a_byte >> 4);  // in bytes 0 and 2
  }
  return __byte_perm(fours[0], fours[1], 0x6420);
}

// Where this thread works. `room` counts the columns from its first to the edge.
struct Place {
  int row, column, room;
};

// Past an edge, the inputs are zeros.
template <bool VECTORS>
INLINE void load_rows(u32 (&pairs)[4][SPAN / 2], const Problem& problem, Place place) {
  UNROLL for (int r = 0; r < 4; ++r) {
    const int row = place.row + 32 * r;
    const u16* from = problem.x + row * problem.x_row + place.column;
    if constexpr (VECTORS) {
      UNROLL for (int i = 0; i < SPAN / 2; i += 4) {
        const uint4 v = row < problem.m ? reinterpret_cast<const uint4*>(from)[i / 4] : uint4{};
        pairs[r][i] = v.x, pairs[r][i + 1] = v.y, pairs[r][i + 2] = v.z, pairs[r][i + 3] = v.w;
      }
    } else {
      auto element = [&](int i) { return row < problem.m && i < place.room ? u32(from[i]) : 0; };
      UNROLL for (int i = 0; i < SPAN / 2; ++i) pairs[r][i] = element(2 * i) | element(2 * i + 1) << 16;
    }
  }
}

template <bool VECTORS>
INLINE void store_rows(const Run<u32, CODE_WORDS> (&codes)[4], const Problem& problem, Place place) {
  UNROLL for (int r = 0; r < 4; ++r) {
    const int row = place.row + 32 * r;
    u8* to = problem.out + row * problem.out_row + u32(place.column) / CODES_A_BYTE;
    if (row >= problem.m) return;
    if constexpr (VECTORS) {
      *reinterpret_cast<Run<u32, CODE_WORDS>*>(to) = codes[r];
    } else {
      UNROLL for (int i = 0; i < 4 * CODE_WORDS; ++i) if (i * CODES_A_BYTE < place.room) to[i] = codes[r].at[i / 4] >> 8 * (i % 4);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_mx(const __grid_constant__ Problem problem) {
  __shared__ uint4 lines[TILES][LINES];

  const u32 down = blockIdx.x / problem.blocks_across, across = blockIdx.x % problem.blocks_across;
  const u32 tile_row = down * LINES / 32, first_line = down * LINES % 32;
  const u32 line = threadIdx.x / ACROSS, inside = threadIdx.x % ACROSS * SPAN;
  const int column = across * ACROSS * SPAN + inside;
  const Place place = {int(128 * tile_row + first_line + line), column, problem.n - column};
  const bool vectors = problem.aligned && place.room >= SPAN;
  await_earlier_launch();

  u32 pairs[4][SPAN / 2];
  if (vectors) load_rows<true>(pairs, problem, place);
  else load_rows<false>(pairs, problem, place);
  const float tensor_scale = RULE == NVFP4 && problem.tensor_scale_at ? *problem.tensor_scale_at : problem.tensor_scale;
  const float its_inverse = RULE == NVFP4 ? div_rn(1.0f, tensor_scale) : 1.0f;

  Run<u32, CODE_WORDS> codes[4];
  u8* const scales = reinterpret_cast<u8*>(&lines[inside / (4 * GROUP)][line]) + inside / GROUP % 4;
  UNROLL for (int r = 0; r < 4; ++r) {
    const float top = top_of(pairs[r]);
    const Scale scale = RULE == NVFP4 ? nvfp4_scale(top, tensor_scale, its_inverse) : mx_scale(top);
    const bool is_padding = place.row + 32 * r >= problem.m || place.room <= 0;
    if (inside % GROUP == 0) scales[4 * r] = is_padding ? 0 : scale.code;
    UNROLL for (int i = 0; i < CODE_WORDS; ++i) {
      codes[r].at[i] = CODES == FP4_E2M1 ? eight_e2m1_codes(pairs[r] + 4 * i, scale.factor) : four_fp8_codes(pairs[r] + 2 * i, scale.factor);
    }
  }
  if (vectors) store_rows<true>(codes, problem, place);
  else store_rows<false>(codes, problem, place);

  __syncthreads();
  const u32 tiles_across = (u32(problem.n) + 4 * GROUP - 1) / (4 * GROUP);
  const u32 tile = threadIdx.x / LINES, tile_column = across * TILES + tile;
  if (tile < TILES && tile_column < tiles_across) {
    const u64 at = (u64(tile_row) * tiles_across + tile_column) * 32 + first_line + threadIdx.x % LINES;
    problem.scale_lines[at] = lines[tile][threadIdx.x % LINES];
  }
}
