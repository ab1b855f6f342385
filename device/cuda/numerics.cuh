// Arithmetic with every rounding spelled out, so that no compiler flag can fuse or flush it.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// In units of 2^32 ns: enough to bound a spin wait, in one register.
INLINE u32 coarse_time() {
  u32 time;
  asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(time));
  return time;
}

// On Hopper a kernel may start while the one before it on the stream still runs. It calls this before it touches
// global memory, and so lets the next one start too.
INLINE void await_earlier_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE float mul_ftz(float a, float b) {
  float d;
  asm("mul.rn.ftz.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}

INLINE float add_ftz(float a, float b) {
  float d;
  asm("add.rn.ftz.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}

INLINE float fma_ftz(float a, float b, float c) {
  float d;
  asm("fma.rn.ftz.f32 %0, %1, %2, %3;" : "=f"(d) : "f"(a), "f"(b), "f"(c));
  return d;
}

// Each of these puts `low` into the low half of its result.

INLINE u32 to_bf16x2(float low, float high) {
  u32 d;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}

INLINE u32 to_f16x2(float low, float high) {
  u32 d;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}
