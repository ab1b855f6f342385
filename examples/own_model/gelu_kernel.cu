// One warp for each 16×8 tile of the output. M, N and K are multiples of 16, 8 and 16.
__device__ float gelu(float x) {
  float power, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(__fmul_rn(x, -2.4554670f)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(__fadd_rn(power, 1.0f)));
  return __fmul_rn(x, sigmoid);
}

// Each unsigned holds two f16 values, so a row has k / 2 of them.
extern "C" __global__ void gemm_gelu(const unsigned* a, const unsigned* b, const float* bias, float* out,
                                     int n, int k) {
  const int group = threadIdx.x / 4, pair = threadIdx.x % 4, pitch = k / 2;
  const int row = blockIdx.y * 16 + group, col = blockIdx.x * 8;
  const unsigned *top = a + row * pitch, *bottom = top + 8 * pitch, *w = b + (col + group) * pitch;
  float sums[4] = {};
  for (int step = 0; step < k / 16; ++step) {
    const int i = 8 * step + pair;
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(top[i]), "r"(bottom[i]), "r"(top[i + 4]), "r"(bottom[i + 4]), "r"(w[i]), "r"(w[i + 4]));
  }
  for (int i = 0; i < 4; ++i) {
    const int j = col + 2 * pair + i % 2;
    out[(row + i / 2 * 8) * n + j] = gelu(__fadd_rn(sums[i], bias[j]));
  }
}
