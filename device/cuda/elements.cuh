// Elements in global memory: exact widening, one rounding on the way out, and stores that respect an edge.
#pragma once
#include "numerics.cuh"

struct F32 {
  using Bits = u32;
  INLINE static float widen(u32 bits) { return __uint_as_float(bits); }
  INLINE static u32 narrow(float x) { return __float_as_uint(x); }
};

struct BF16 {
  using Bits = u16;
  INLINE static float widen(u16 bits) { return __uint_as_float(u32(bits) << 16); }
  INLINE static u16 narrow(float x) { return to_bf16x2(x, 0.0f); }
};

struct F16 {
  using Bits = u16;
  INLINE static float widen(u16 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  INLINE static u16 narrow(float x) { return to_f16x2(x, 0.0f); }
};

struct E4M3 {
  using Bits = u8;
  INLINE static u8 narrow(float x) {  // saturating
#if __CUDA_ARCH__ >= 890 && !CFG_SOFTWARE_FP8
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return pair;
#else
    const u32 sign = __float_as_uint(x) >> 24 & 0x80, magnitude = __float_as_uint(x) & 0x7FFFFFFF;
    if (magnitude > 0x7F800000) return 0x7F;
    // Below 2^-6 the codes count steps of 2^-9, which is also the last place of a float32 beside 2^14.
    if (magnitude < 0x3C800000) return sign | __float_as_uint(add_ftz(__uint_as_float(magnitude), 16384.0f)) & 0xF;
    return sign | min(((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - (120 << 3), 0x7Eu);
#endif
  }
};

template <class Bits, int COUNT>
struct alignas(COUNT * sizeof(Bits)) Run {
  Bits at[COUNT];
};

// Stores the first `room` of COUNT neighbours, as one vector where they all fit and are aligned.
template <class Type, int COUNT>
INLINE void store_run(typename Type::Bits* to, const float (&x)[COUNT], int room) {
  Run<typename Type::Bits, COUNT> run;
  UNROLL for (int i = 0; i < COUNT; ++i) run.at[i] = Type::narrow(x[i]);
  if (room >= COUNT && u64(to) % sizeof(run) == 0) {
    *reinterpret_cast<decltype(run)*>(to) = run;
  } else {
    UNROLL for (int i = 0; i < COUNT; ++i) if (i < room) to[i] = run.at[i];
  }
}

// The reverse. Past `room` it gives zeros.
template <class Type, int COUNT>
INLINE void load_run(float (&x)[COUNT], const typename Type::Bits* from, int room) {
  Run<typename Type::Bits, COUNT> run = {};
  if (room >= COUNT && u64(from) % sizeof(run) == 0) {
    run = *reinterpret_cast<const decltype(run)*>(from);
  } else {
    UNROLL for (int i = 0; i < COUNT; ++i) if (i < room) run.at[i] = from[i];
  }
  UNROLL for (int i = 0; i < COUNT; ++i) x[i] = Type::widen(run.at[i]);
}

INLINE float ex2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
