// One thread for each output. Integer sums are exact in any order, so only the scaling decides the bits.
extern "C" __global__ void int8_gemm(const signed char* a, const signed char* b, const float* scale_a,
                                     const float* scale_b, float* out, int m, int n, int k) {
  const int col = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;
  if (col >= n) return;
  int sum = 0;
  for (int i = 0; i < k; ++i) sum += a[row * k + i] * b[col * k + i];
  // CuPy always compiles with -ftz=true, so even these intrinsics flush subnormals. So does the model.
  // A kernel that must keep them needs inline PTX, or a cubin of its own in cupy.RawModule(path=...).
  out[row * n + col] = __fmul_rn(__int2float_rn(sum), __fmul_rn(scale_b[col], scale_a[row]));
}
