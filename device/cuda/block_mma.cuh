// One block's tile of a·bᵀ with mma.sync: a cp.async pipeline into swizzled shared memory, then the
// rearrangement that gives each thread runs of four neighbouring columns. The launcher defines the CFG_ macros.
#pragma once
#include "mma.cuh"

extern __shared__ __align__(128) u8 shared[];

// Blocks next to each other in the grid take a band of 2^log_band column tiles, and so share operands in L2.
INLINE int2 swizzled_tile(int log_band) {
  return {int(blockIdx.x >> log_band), int((blockIdx.y << log_band) + (blockIdx.x & ((1 << log_band) - 1)))};
}

// Warps count through N, then M, then the K groups. Group g multiplies part g of every tile's depth.
template <class Mma, int TILE_M, int TILE_N, int DEPTH_BYTES, int WARPS_M, int WARPS_N, int K_GROUPS, int STAGES>
struct BlockMma {
  using Value = typename Mma::Accumulator;
  static constexpr int THREADS = 32 * WARPS_M * WARPS_N * K_GROUPS;
  static constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N;
  static constexpr int ATOMS_M = WARP_M / 16, ATOMS_N = WARP_N / 8, STEPS = DEPTH_BYTES / K_GROUPS / 32;
  static_assert(WARP_M % 16 == 0 && WARP_N % 16 == 0 && STEPS > 0 && STAGES > 1);

  // Loading: a thread copies the same 16-byte chunk of every ROWS_A_PASS-th row.
  static constexpr int CHUNKS = DEPTH_BYTES / 16, ROWS_A_PASS = THREADS / CHUNKS;
  static constexpr int PASSES_A = ceil_div(TILE_M, ROWS_A_PASS), PASSES_B = ceil_div(TILE_N, ROWS_A_PASS);
  static constexpr int STAGE_BYTES = (TILE_M + TILE_N) * DEPTH_BYTES;

  // Rearranging: 8 words of padding keep a warp's pairs in different banks.
  static constexpr int PITCH = TILE_N + 8, RUNS = TILE_M * TILE_N / 4 / THREADS, RUN_ROWS = THREADS * 4 / TILE_N;
  static_assert(THREADS * 4 % TILE_N == 0 && TILE_M % RUN_ROWS == 0);
  static_assert(STAGES * STAGE_BYTES <= CFG_SHARED_BYTES && K_GROUPS * TILE_M * PITCH * 4 <= CFG_SHARED_BYTES);

  Value accum[ATOMS_M][ATOMS_N][4] = {};

  INLINE static int lane() { return threadIdx.x % 32; }
  INLINE static int warp_column() { return threadIdx.x / 32 % WARPS_N * WARP_N; }
  INLINE static int warp_row() { return threadIdx.x / 32 / WARPS_N % WARPS_M * WARP_M; }
  INLINE static int k_group() { return threadIdx.x / 32 / (WARPS_N * WARPS_M); }

  // The eight rows that ldmatrix reads at once must fall into different banks.
  INLINE static u32 place(int row, int chunk) {
    return row * DEPTH_BYTES + (chunk ^ (CHUNKS >= 8 ? row % 8 : row % 8 * CHUNKS / 8)) * 16;
  }

  // Accumulates `bytes` of K from a and b on. a_row(r) and b_row(r) give where the tile's row r starts, in
  // units of 16 bytes. Past its edge they must give some row that exists; those results are never stored.
  template <class RowOfA, class RowOfB>
  INLINE void multiply(const u8* a, const u8* b, int bytes, RowOfA a_row, RowOfB b_row) {
    const int first_row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
    u32 from[PASSES_A + PASSES_B];
    UNROLL for (int i = 0; i < PASSES_A; ++i) from[i] = a_row(first_row + i * ROWS_A_PASS) + chunk;
    UNROLL for (int i = 0; i < PASSES_B; ++i) from[PASSES_A + i] = b_row(first_row + i * ROWS_A_PASS) + chunk;
    const u32 ring = __cvta_generic_to_shared(shared);
    int unread = bytes - 16 * chunk;
    u32 writing = 0, reading = 0;

    // A tile's copies are spread over its steps. What lies past the end of K arrives as zeros.
    auto copy_part = [&](int part) {
      const int size = min(max(unread, 0), 16);
      UNROLL for (int i = 0; i < PASSES_A + PASSES_B; ++i) {
        const bool of_a = i < PASSES_A;
        const int row = first_row + (of_a ? i : i - PASSES_A) * ROWS_A_PASS, rows = of_a ? TILE_M : TILE_N;
        if (i * (STEPS > 1 ? STEPS - 1 : 1) / (PASSES_A + PASSES_B) != part) continue;
        if (rows % ROWS_A_PASS && row >= rows) continue;
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                         ring + writing + (of_a ? 0 : TILE_M * DEPTH_BYTES) + place(row, chunk)),
                     "l"(reinterpret_cast<const uint4*>(of_a ? a : b) + from[i]), "r"(size)
                     : "memory");
      }
      if (part == STEPS - 1) {
        asm volatile("cp.async.commit_group;" ::: "memory");
        a += DEPTH_BYTES, b += DEPTH_BYTES, unread -= DEPTH_BYTES;
        writing = next_stage(writing);
      }
    };
    auto await_tile = [] {
      asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
      __syncthreads();
    };

    UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) UNROLL for (int part = 0; part < STEPS; ++part)
      copy_part(part);
    await_tile();
    Fragments next = load_fragments(ring, 0);
    _Pragma("unroll 1") for (int left = bytes; left > 0; left -= DEPTH_BYTES) {
      UNROLL for (int step = 0; step < STEPS; ++step) {
        const Fragments now = next;
        // These copies overwrite the tile before this one, which every warp had read by the last barrier.
        copy_part(step);
        if (step == STEPS - 1) await_tile(), reading = next_stage(reading);
        next = load_fragments(ring + reading, (step + 1) % STEPS);
        UNROLL for (int i = 0; i < ATOMS_M; ++i) UNROLL for (int j = 0; j < ATOMS_N; ++j)
          Mma::multiply(accum[i][j], now.a[i], now.b[j / 2][j % 2 * 2], now.b[j / 2][j % 2 * 2 + 1]);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();  // shared memory is now free for the rearrangement
  }

  // Calls visit(pair of values, row, column) for this thread's part of the accumulator.
  template <class Visit>
  INLINE void for_each_pair(Visit visit) {
    UNROLL for (int i = 0; i < ATOMS_M; ++i) UNROLL for (int j = 0; j < ATOMS_N; ++j)
    UNROLL for (int half = 0; half < 2; ++half)
      visit(accum[i][j] + 2 * half, warp_row() + 16 * i + 8 * half + lane() / 4, warp_column() + 8 * j + lane() % 4 * 2);
  }

  // Afterwards `run` gives the tile back in runs of four columns.
  INLINE void rearrange() {
    for_each_pair([](Value* pair, int row, int column) {
      reinterpret_cast<Pair*>(shared)[((k_group() * TILE_M + row) * PITCH + column) / 2] = {{pair[0], pair[1]}};
    });
    __syncthreads();
  }

  struct alignas(16) Four {
    Value at[4];
  };

  INLINE static int run_row(int run) { return run * RUN_ROWS + threadIdx.x * 4 / TILE_N; }
  INLINE static int run_column() { return threadIdx.x * 4 % TILE_N; }
  INLINE static Four run(int run, int group = 0) {
    return reinterpret_cast<const Four*>(shared)[((group * TILE_M + run_row(run)) * PITCH + run_column()) / 4];
  }

 private:
  struct alignas(8) Pair {
    Value at[2];
  };

  struct Fragments {
    u32 a[ATOMS_M][4], b[ATOMS_N / 2][4];
  };

  INLINE static u32 next_stage(u32 offset) { return offset == (STAGES - 1) * STAGE_BYTES ? 0 : offset + STAGE_BYTES; }

  INLINE static Fragments load_fragments(u32 stage, int step) {
    const int chunk = 2 * (k_group() * STEPS + step);
    const u32 a = stage + place(warp_row() + lane() % 16, chunk + lane() / 16);
    const u32 b = stage + place(TILE_M + warp_column() + lane() / 16 * 8 + lane() % 8, chunk + lane() / 8 % 2);
    Fragments loaded;
    UNROLL for (int i = 0; i < ATOMS_M; ++i) ldmatrix(loaded.a[i], a + i * 16 * DEPTH_BYTES);
    UNROLL for (int j = 0; j < ATOMS_N / 2; ++j) ldmatrix(loaded.b[j], b + j * 16 * DEPTH_BYTES);
    return loaded;
  }
};

constexpr int TILE_M = CFG_TILE_M, TILE_N = CFG_TILE_N, K_GROUPS = CFG_K_GROUPS;
using Block = BlockMma<CFG_MMA, TILE_M, TILE_N, CFG_DEPTH_BYTES, CFG_WARPS_M, CFG_WARPS_N, K_GROUPS, CFG_STAGES>;
