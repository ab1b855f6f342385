// Times one warp-wide load from shared memory. Each block has its own 32 addresses, and all of its warps repeat
// that load, so that shared memory and not latency sets the pace.
#include "mma.cuh"

extern __shared__ __align__(128) u8 shared[];

// CFG_WORDS registers for each lane, by ldmatrix if CFG_MATRIX. All are used, or the load would be narrowed.
INLINE u32 load(u32 address) {
  u32 d[4] = {};
#define LOAD(INSTRUCTION) \
  asm volatile(INSTRUCTION ", [%4];" : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(address) : "memory")
  if constexpr (CFG_MATRIX) {
    if constexpr (CFG_WORDS == 1) LOAD("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}");
    if constexpr (CFG_WORDS == 2) LOAD("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}");
    if constexpr (CFG_WORDS == 4) ldmatrix(d, address);
  } else {
    if constexpr (CFG_WORDS == 1) LOAD("ld.volatile.shared.b32 %0");
    if constexpr (CFG_WORDS == 2) LOAD("ld.volatile.shared.v2.b32 {%0, %1}");
    if constexpr (CFG_WORDS == 4) LOAD("ld.volatile.shared.v4.b32 {%0, %1, %2, %3}");
  }
  return d[0] ^ d[1] ^ d[2] ^ d[3];
}

// `drift` is 0, but the compiler cannot know, so it hoists no load. Steps of 128 bytes keep the banks.
extern "C" __global__ void __launch_bounds__(1024, 1)
    time_loads(const u32 (*addresses)[32], int rounds, u32 drift, long long* cycles, u32* sink) {
  u32 address = __cvta_generic_to_shared(shared) + addresses[blockIdx.x][threadIdx.x % 32], seen = 0;
  __syncthreads();
  const long long start = clock64();
#pragma unroll 1
  for (int round = 0; round < rounds; ++round, address += drift) {
    UNROLL for (int i = 0; i < CFG_UNROLL; ++i) seen ^= load(address + 128 * i);
  }
  sink[blockIdx.x * blockDim.x + threadIdx.x] = seen;
  __syncthreads();
  if (threadIdx.x == 0) cycles[blockIdx.x] = clock64() - start;
}
