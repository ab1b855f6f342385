// ScaledGmmaFP8_TN alone: one warpgroup walks one tile, and dumps its accumulator as each thread holds it.
#include "async_copy.cuh"
#include "scaled_gmma.cuh"

using Gmma = ScaledGmmaFP8_TN<CFG_TILE_M, CFG_TILE_N, CFG_TILE_K, CFG_BATCH_M, CFG_BATCH_N, CFG_PIPE_M, CFG_PIPE_N>;
constexpr int BOX_ROWS = 32, BOX_BYTES = BOX_ROWS * CFG_TILE_K;

extern __shared__ __align__(1024) u8 shared[];

// u is [blocks, TILE_M] and v is [blocks, V_COUNT].
extern "C" __global__ void __launch_bounds__(128, 1)
    scaled_gmma(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_b, const float* u,
                const float* v, int blocks, int lead, float* dump) {
  const u32 a = shared_address(shared), b = a + CFG_TILE_M * CFG_TILE_K;
  const Barrier loaded{b + CFG_TILE_N * CFG_TILE_K};
  if (threadIdx.x == 0) loaded.init(1), publish_barriers();

  Gmma::AccumC accum = {};
  for (int block = 0; block < blocks; ++block) {
    __syncthreads();
    if (threadIdx.x == 0) {
      loaded.arrive_and_expect((CFG_TILE_M + CFG_TILE_N) * CFG_TILE_K);
      for (int i = 0; i < CFG_TILE_M / BOX_ROWS; ++i)
        tma_load(a + i * BOX_BYTES, map_a, block * CFG_TILE_K, i * BOX_ROWS, 0, loaded);
      for (int i = 0; i < CFG_TILE_N / BOX_ROWS; ++i)
        tma_load(b + i * BOX_BYTES, map_b, block * CFG_TILE_K, i * BOX_ROWS, 0, loaded);
    }
    loaded.wait(block & 1);
    __syncwarp();
    Gmma::multiply(
        accum, Gmma::Operand::at(a), Gmma::Operand::at(b), lead,
        [&](Gmma::FragU& frag_u, Gmma::FragV& frag_v) {
          Gmma::load_u(frag_u, u + block * CFG_TILE_M + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4);
          UNROLL for (int i = 0; i < Gmma::V_COUNT; ++i) frag_v[i] = v[block * Gmma::V_COUNT + i];
        },
        [] {});
  }

  float* to = dump + threadIdx.x * (sizeof(accum) / sizeof(float));
  Gmma::for_each_atom(accum, [&](Gmma::Atom& atom, int, int) {
    UNROLL for (int i = 0; i < Gmma::OP_N / 2; ++i) *to++ = atom[i];
  });
}
