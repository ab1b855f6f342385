// Probes of mma.sync and the layouts round it. Registers come and go as each thread holds them.
#include "block_mma.cuh"

// One instruction for each block of one warp.
extern "C" __global__ void mma_raw(const u32 (*a)[4], const u32 (*b)[2], const Block::Value (*c)[4], Block::Value (*d)[4]) {
  const int thread = blockIdx.x * 32 + threadIdx.x;
  Block::Value sum[4];
  UNROLL for (int i = 0; i < 4; ++i) sum[i] = c[thread][i];
  CFG_MMA::multiply(sum, a[thread], b[thread][0], b[thread][1]);
  UNROLL for (int i = 0; i < 4; ++i) d[thread][i] = sum[i];
}

#if __CUDA_ARCH__ >= 900
// Lane i points at the i-th 16 bytes. out is [4, 32, 4]: registers after ldmatrix of x, the same transposed,
// and shared memory after stmatrix of x as registers, the same transposed.
extern "C" __global__ void matrix_moves(const uint4* x, uint4* out) {
  uint4* rows = reinterpret_cast<uint4*>(shared);
  const u32 lane = threadIdx.x, address = __cvta_generic_to_shared(rows + lane);
  const uint4 mine = rows[lane] = x[lane];
  __syncwarp();
  u32 d[4];
  ldmatrix(d, address);
  out[lane] = {d[0], d[1], d[2], d[3]};
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
               : "r"(address)
               : "memory");
  out[32 + lane] = {d[0], d[1], d[2], d[3]};
#define STMATRIX(MODIFIER, TO)                                                                              \
  __syncwarp();                                                                                             \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" MODIFIER ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), \
               "r"(mine.x), "r"(mine.y), "r"(mine.z), "r"(mine.w)                                           \
               : "memory");                                                                                 \
  __syncwarp();                                                                                             \
  out[TO + lane] = rows[lane];
  STMATRIX("", 64)
  STMATRIX(".trans", 96)
}
#endif

// Each register holds its own number. `image` is shared memory, with -1 in its padding, and `runs` is
// [threads, K groups, runs, 4].
extern "C" __global__ void rearrangement(int* image, Block::Four* runs) {
  constexpr int WORDS = K_GROUPS * TILE_M * Block::PITCH, REGISTERS = Block::ATOMS_M * Block::ATOMS_N * 4;
  for (int i = threadIdx.x; i < WORDS; i += blockDim.x) reinterpret_cast<int*>(shared)[i] = -1;
  __syncthreads();
  Block block;
  UNROLL for (int i = 0; i < REGISTERS; ++i)
    block.accum[i / 4 / Block::ATOMS_N][i / 4 % Block::ATOMS_N][i % 4] = threadIdx.x * REGISTERS + i;
  block.rearrange();
  for (int i = threadIdx.x; i < WORDS; i += blockDim.x) image[i] = reinterpret_cast<int*>(shared)[i];
  for (int i = 0; i < K_GROUPS * Block::RUNS; ++i)
    runs[threadIdx.x * K_GROUPS * Block::RUNS + i] = Block::run(i % Block::RUNS, i / Block::RUNS);
}

// dump is [grid x, grid y, 2].
extern "C" __global__ void block_order(int log_band, int2* dump) {
  dump[blockIdx.x * gridDim.y + blockIdx.y] = swizzled_tile(log_band);
}
