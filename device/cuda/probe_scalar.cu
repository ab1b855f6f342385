// Probes of single CUDA-core instructions: one thread for each element.
#include "numerics.cuh"

extern "C" __global__ void convert(const float* x, int count, u16* f16, u16* bf16, u8* e4m3, u8* e5m2) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  f16[i] = to_f16x2(x[i], 0.0f);
  bf16[i] = to_bf16x2(x[i], 0.0f);
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x[i]));
  e4m3[i] = pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x[i]));
  e5m2[i] = pair;
}

// x is [count, 3]. out is [count, 6]: add, mul and fma, then the same with flush to zero.
extern "C" __global__ void arithmetic(const float* x, int count, float* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const float a = x[3 * i], b = x[3 * i + 1], c = x[3 * i + 2];
  float* d = out + 6 * i;
  asm("add.rn.f32 %0, %1, %2;" : "=f"(d[0]) : "f"(a), "f"(c));
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(d[1]) : "f"(a), "f"(b));
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(d[2]) : "f"(a), "f"(b), "f"(c));
  d[3] = add_ftz(a, c);
  d[4] = mul_ftz(a, b);
  d[5] = fma_ftz(a, b, c);
}
