// The special function unit, and the library functions beside it. out is [6, count].
#include "elements.cuh"

// With no x, the inputs are the bit patterns from `first` on.
extern "C" __global__ void sfu(const float* x, u32 first, u32 count, float* out) {
  const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const float input = x ? x[i] : __uint_as_float(first + i);
  out[i] = ex2(input);
  out[i + count] = rcp(input);
  out[i + 2 * count] = exp2f(input);
  out[i + 3 * count] = expf(input);
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(out[i + 4 * count]) : "f"(input));
  out[i + 5 * count] = logf(input);
}
