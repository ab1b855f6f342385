// Writes tokens into the paged cache, quantising them if it is quantised. A warp takes one row of K or of V.
#include "kv_cache.cuh"

constexpr int LANE_PAIRS = D / 64;

struct Tokens {
  const u32 *k, *v;  // [tokens, KV heads, D / 2] pairs of T
  const int2* places;  // each token's sequence and position
};

// The nearest code of a float format, ties to even, saturating. NaN gives 0.
template <int FRACTION_BITS, int BIAS, u32 LARGEST_CODE, u32 SIGN>
INLINE u32 float_code(float y) {
  constexpr int DROPPED = 23 - FRACTION_BITS;
  const u32 sign = __float_as_uint(y) >> 31 ? SIGN : 0, magnitude = __float_as_uint(y) & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return 0;
  // Subnormal codes count steps of the last place of this float32.
  constexpr u32 BESIDE = 128 - BIAS + DROPPED << 23;
  if (magnitude < 128 - BIAS << 23)
    return sign | __float_as_uint(add_ftz(__uint_as_float(magnitude), __uint_as_float(BESIDE))) - BESIDE;
  const u32 rounded = magnitude + (1 << DROPPED - 1) - 1 + (magnitude >> DROPPED & 1) >> DROPPED;
  return sign | min(rounded - (127 - BIAS << FRACTION_BITS), LARGEST_CODE);
}

INLINE u32 code_of(float y) {
  if constexpr (FORMAT == FP8) return float_code<3, 7, 0x7E, 0x80>(y);
  else if constexpr (FORMAT == FP4) return float_code<1, 1, 7, 8>(y);
  else return min(__float2uint_rn(y), FORMAT == U8 ? 255u : 15u);
}

extern "C" __global__ void __launch_bounds__(64)
    append_kv(const __grid_constant__ Tokens tokens, const __grid_constant__ Cache cache) {
  const int lane = threadIdx.x % 32, of_v = threadIdx.x / 32;
  const int2 place = tokens.places[blockIdx.x];
  const i64 row = cache.row(place.x, blockIdx.y, place.y);
  const u32* from = (of_v ? tokens.v : tokens.k) + (i64(blockIdx.x) * cache.kv_heads + blockIdx.y) * (D / 2);
  u8* to = (of_v ? cache.v : cache.k) + row * ROW_BYTES;

  u32 x[LANE_PAIRS];
  UNROLL for (int i = 0; i < LANE_PAIRS; ++i) x[i] = from[32 * i + lane];
  if constexpr (!QUANTISED) {
    UNROLL for (int i = 0; i < LANE_PAIRS; ++i) reinterpret_cast<u32*>(to)[32 * i + lane] = x[i];
  } else {
    // fminf and fmaxf pass over NaN, and order -0 below +0.
    float low = low_of(x[0]), high = low;
    UNROLL for (int i = 0; i < LANE_PAIRS; ++i) {
      low = fminf(low, fminf(low_of(x[i]), high_of(x[i])));
      high = fmaxf(high, fmaxf(low_of(x[i]), high_of(x[i])));
    }
    UNROLL for (int distance = 16; distance; distance /= 2) {
      low = fminf(low, __shfl_xor_sync(~0u, low, distance));
      high = fmaxf(high, __shfl_xor_sync(~0u, high, distance));
    }
    constexpr float STEP = 1.0 / (FORMAT == U8 ? 255 : FORMAT == U4 ? 15 : FORMAT == FP8 ? 896 : 12);
    const float zero = FORMAT == U8 || FORMAT == U4 ? low : fma_ftz(high, 0.5f, mul_ftz(low, 0.5f));
    const u32 scale_zero = pair_of(mul_ftz(add_ftz(high, -low), STEP), zero);
    const float inverse = rcp(low_of(scale_zero));
    if (lane == 0) (&cache.params[row].x)[of_v] = scale_zero;
    UNROLL for (int i = 0; i < LANE_PAIRS; ++i) {
      const u32 y = mul_pair(fma_pair(twice(scale_zero >> 16), pair_of(-1.0f, -1.0f), x[i]), pair_of(inverse, inverse));
      const u32 even = code_of(low_of(y)), odd = code_of(high_of(y));
      if (ROW_BYTES == D) reinterpret_cast<u16*>(to)[32 * i + lane] = even | odd << 8;
      else to[32 * i + lane] = even | odd << 4;
    }
  }
}
