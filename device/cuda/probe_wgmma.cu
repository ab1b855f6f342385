// Probes of wgmma. They dump what a whole GEMM would hide: a wrong layout can cancel itself out.
#include "async_copy.cuh"
#include "wgmma.cuh"

extern __shared__ __align__(1024) u8 shared[];

// One step for each block: d = c + a·bᵀ, with 64 rows of each operand and 32 bytes of K.
extern "C" __global__ void wgmma_step(const __grid_constant__ TensorMap map_a,
                                      const __grid_constant__ TensorMap map_b, const float* c, float* d) {
  constexpr int OPERAND_BYTES = 64 * 32;
  const u32 a = shared_address(shared), b = a + OPERAND_BYTES;
  const Barrier loaded{b + OPERAND_BYTES};
  if (threadIdx.x == 0) {
    loaded.init(1);
    publish_barriers();
    loaded.arrive_and_expect(2 * OPERAND_BYTES);
    tma_load(a, map_a, 0, 0, blockIdx.x, loaded);
    tma_load(b, map_b, 0, 0, blockIdx.x, loaded);
  }
  __syncthreads();
  loaded.wait(0);

  const int lane = threadIdx.x % 32, row = blockIdx.x * 64 + threadIdx.x / 32 * 16 + lane / 4;
  auto element = [&](int i) { return (row + i / 2 % 2 * 8) * 64 + i / 4 * 8 + lane % 4 * 2 + i % 2; };
  float registers[32];
  UNROLL for (int i = 0; i < 32; ++i) registers[i] = c[element(i)];
  pin(registers);
  wgmma_fence();
  wgmma(registers, Descriptor<32>::at(a).bits(), Descriptor<32>::at(b).bits(), true);
  wgmma_commit();
  wgmma_wait<0>();
  pin(registers);
  UNROLL for (int i = 0; i < 32; ++i) d[element(i)] = registers[i];
}

// One step on a given image of shared memory with given descriptors, whose addresses count from the image.
// The registers come back as each thread holds them.
extern "C" __global__ void wgmma_raw(const u8* image, int image_bytes, const u64* descriptors, float* dump) {
  for (int i = threadIdx.x; i < image_bytes; i += blockDim.x) shared[i] = image[i];
  fence_for_async();
  __syncthreads();
  const u64 base = shared_address(shared) >> 4;
  float registers[CFG_N / 2];
  wgmma_fence();
  wgmma(registers, descriptors[0] + base, descriptors[1] + base, false);
  wgmma_commit();
  wgmma_wait<0>();
  pin(registers);
  UNROLL for (int i = 0; i < CFG_N / 2; ++i) dump[threadIdx.x * (CFG_N / 2) + i] = registers[i];
}

// Shared memory, byte for byte, after TMA has loaded one box.
extern "C" __global__ void tma_image(const __grid_constant__ TensorMap map, int box_bytes, u8* dump) {
  const Barrier loaded{shared_address(shared) + box_bytes};
  if (threadIdx.x == 0) {
    loaded.init(1);
    publish_barriers();
    loaded.arrive_and_expect(box_bytes);
    tma_load(shared_address(shared), map, 0, 0, 0, loaded);
  }
  __syncthreads();
  loaded.wait(0);
  for (int i = threadIdx.x; i < box_bytes; i += blockDim.x) dump[i] = shared[i];
}
