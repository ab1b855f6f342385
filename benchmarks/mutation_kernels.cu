// Correct kernels that lean on barriers, for verify_mutants.py.
#include <cuda_fp16.h>

// c = a b, in tiles of 8. All three sizes are ragged.
extern "C" __global__ void tiled_matmul(const __half* a, const __half* b, float* c, int m, int n, int k) {
  __shared__ float left[8][8], right[8][8];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 8 + y, column = blockIdx.x * 8 + x;
  float sum = 0.f;
  for (int start = 0; start < k; start += 8) {
    left[y][x] = row < m && start + x < k ? __half2float(a[row * k + start + x]) : 0.f;
    right[y][x] = start + y < k && column < n ? __half2float(b[(start + y) * n + column]) : 0.f;
    __syncthreads();
    for (int i = 0; i < 8; i++) sum += left[y][i] * right[i][x];
    __syncthreads();
  }
  if (row < m && column < n) c[row * n + column] = sum;
}

// The running sums of each row, of up to 128 elements.
extern "C" __global__ void scan(const float* x, float* y, int n) {
  __shared__ float sums[128];
  int i = threadIdx.x;
  sums[i] = i < n ? x[blockIdx.x * n + i] : 0.f;
  __syncthreads();
  for (int step = 1; step < n; step *= 2) {
    float earlier = i >= step ? sums[i - step] : 0.f;
    __syncthreads();
    sums[i] += earlier;
    __syncthreads();
  }
  if (i < n) y[blockIdx.x * n + i] = sums[i];
}

// GELU, in its form with tanh, of each element less its row's mean.
extern "C" __global__ void centred_gelu(const __half* x, float* y, int n) {
  __shared__ float parts[64];
  int t = threadIdx.x;
  float sum = 0.f;
  for (int i = t; i < n; i += 64) sum += __half2float(x[blockIdx.x * n + i]);
  parts[t] = sum;
  __syncthreads();
  for (int half = 32; half > 0; half /= 2) {
    if (t < half) parts[t] += parts[t + half];
    __syncthreads();
  }
  for (int i = t; i < n; i += 64) {
    float v = __half2float(x[blockIdx.x * n + i]) - parts[0] / n;
    y[blockIdx.x * n + i] = 0.5f * v * (1.f + tanhf(0.7978845608f * (v + 0.044715f * v * v * v)));
  }
}
