// The int8 GEMM on Hopper: a persistent block, in which one thread fills a ring of stages by TMA and two
// warpgroups each multiply 64 rows by 256 columns. The visitors are those of the mma.sync kernel.
#define WGMMA_INTEGERS
#include "async_copy.cuh"
#include "int8_visitors.cuh"
#include "tile_scheduler.cuh"
#include "wgmma.cuh"

constexpr int TILE_M = 128, TILE_N = 256, TILE_K = 128, STAGES = 4, MATH_WARPS = 8, STRIP = 64;

struct Problem {
  Extent extent;
  Out::Bits* out;
  i64 out_batch, out_row;  // strides, in elements
  int batches, a_batched, b_batched, k_blocks;
};

struct Shared {
  u8 a[STAGES][TILE_M * TILE_K];
  u8 b[STAGES][TILE_N * TILE_K];
  int strips[MATH_WARPS][16][STRIP];
  u64 full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= CFG_SHARED_BYTES, "the launcher asks for too little shared memory");

extern __shared__ __align__(1024) Shared shared[];

// `step` counts the block's stages from its first tile on.
INLINE Barrier full(u32 step) { return {shared_address(shared->full + step % STAGES)}; }
INLINE Barrier empty(u32 step) { return {shared_address(shared->empty + step % STAGES)}; }
INLINE u32 parity(u32 step) { return step / STAGES & 1; }

template <class Work>
INLINE void for_each_tile(const Problem& problem, Work work) {
  const int each = ceil_div(problem.extent.m, TILE_M) * ceil_div(problem.extent.n, TILE_N);
  for (int index = blockIdx.x; index < each * problem.batches; index += gridDim.x) {
    Tile tile;
    TileScheduler<TILE_M, TILE_N, 1, 1, false>().find(problem.extent, index % each, 0, 0, tile);
    work(tile, index / each);
  }
}

// A warp's 16 rows of one strip pass through shared memory, which gives each lane the same four columns of 8 rows.
template <class Visitor>
INLINE void visit_and_store(const int* sums, const Visitor& visitor, const float* of_rows, const Problem& problem, int warp,
                            int batch, int warp_row, int first) {
  const int lane = threadIdx.x % 32;
  auto place = [&](int row, int column) { return &shared->strips[warp][row][column ^ row % 4 * 8]; };
  __syncwarp();
  UNROLL for (int i = 0; i < STRIP / 2; i += 2)
    *reinterpret_cast<int2*>(place(lane / 4 + i % 4 * 4, i / 4 * 8 + lane % 4 * 2)) = {sums[i], sums[i + 1]};
  __syncwarp();
  float x[8][4];
  UNROLL for (int run = 0; run < 8; ++run) {
    const auto four = *reinterpret_cast<const Run<int, 4>*>(place(2 * run + lane / 16, lane % 16 * 4));
    UNROLL for (int i = 0; i < 4; ++i) x[run][i] = visitor.visit(four.at[i], of_rows[run], i);
  }
  Out::Bits* out = problem.out + batch * problem.out_batch + (warp_row + lane / 16) * problem.out_row + first;
  UNROLL for (int run = 0; run < 8; ++run, out += 2 * problem.out_row)
    if (warp_row + 2 * run + lane / 16 < problem.extent.m) store_run<Out>(out, x[run], problem.extent.n - first);
}

extern "C" __global__ void __launch_bounds__(32 * MATH_WARPS + 128, 1)
    gemm_int8(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_b,
              const __grid_constant__ Problem problem, const __grid_constant__ CFG_VISITOR::Params params) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler it is uniform
  if (threadIdx.x == 0) {
    prefetch(map_a);
    prefetch(map_b);
    for (int i = 0; i < STAGES; ++i) full(i).init(1), empty(i).init(MATH_WARPS);
    publish_barriers();
  }
  __syncthreads();
  await_earlier_launch();

  u32 step = 0;
  if (warp >= MATH_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp > MATH_WARPS || !elect_one()) return;
    for_each_tile(problem, [&](const Tile& tile, int batch) {
      for (int k = 0; k < problem.k_blocks; ++k, ++step) {
        empty(step).wait(parity(step) ^ 1);
        full(step).arrive_and_expect((TILE_M + TILE_N) * TILE_K);
        tma_load(shared_address(shared->a[step % STAGES]), map_a, k * TILE_K, tile.row, batch * problem.a_batched, full(step));
        tma_load(shared_address(shared->b[step % STAGES]), map_b, k * TILE_K, tile.column, batch * problem.b_batched, full(step));
      }
    });
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const bool leader = threadIdx.x % 32 == 0;
    for_each_tile(problem, [&](const Tile& tile, int batch) {
      const int first = tile.column + threadIdx.x % 16 * 4;
      const int warp_row = tile.row + 16 * warp;
      float of_rows[8];  // read once for all strips: the compiler cannot reuse a load across a store
      UNROLL for (int run = 0; run < 8; ++run)
        of_rows[run] = CFG_VISITOR::read_row(params, batch, min(warp_row + 2 * run + int(threadIdx.x % 32 / 16), problem.extent.m - 1));
      auto visitor = [&](int strip) { return CFG_VISITOR(params, batch, first + strip * STRIP, problem.extent.n); };
      CFG_VISITOR visitors[] = {visitor(0), visitor(1), visitor(2), visitor(3)};  // their loads hide behind the products
      int sums[TILE_N / 2];
      _Pragma("unroll 1") for (int k = 0; k < problem.k_blocks; ++k, ++step) {
        const auto a = Descriptor<TILE_K>::at(shared_address(shared->a[step % STAGES]) + warp / 4 * 64 * TILE_K);
        const auto b = Descriptor<TILE_K>::at(shared_address(shared->b[step % STAGES]));
        full(step).wait(parity(step));
        wgmma_fence();
        UNROLL for (int i = 0; i < TILE_K; i += 32) wgmma(sums, a.plus(i).bits(), b.plus(i).bits(), k > 0 || i > 0);
        wgmma_commit();
        wgmma_wait<1>();
        if (k > 0 && leader) empty(step - 1).arrive();
      }
      wgmma_wait<0>();
      pin(sums);
      if (leader) empty(step - 1).arrive();
      UNROLL for (int i = 0; i < TILE_N / STRIP; ++i)
        visit_and_store(sums + i * STRIP / 2, visitors[i], of_rows, problem, warp, batch, warp_row, first + i * STRIP);
    });
  }
}
