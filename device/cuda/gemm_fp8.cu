// GemmUniversalSm90_v5: out = Σ over blocks of K of (U·V) · (A·Bᵀ), for e4m3 operands with float32 scales.
//
// One producer warpgroup fills a ring of stages in shared memory. The math warpgroups form TEAMS teams,
// which take the block's tiles in turn: while one team stores a tile, the other has the tensor cores.
// With CFG_IN_FLIGHT there is one team, whose products roll along K.
// The launcher defines the CFG_ macros.
#include "async_copy.cuh"
#include "rolling_gmma.cuh"
#include "tile_scheduler.cuh"

constexpr int TILE_M = CFG_TILE_M, TILE_N = CFG_TILE_N, TILE_K = SCALE_BLOCK;
constexpr int STAGES = CFG_STAGES, TEAMS = CFG_TEAMS;
constexpr int CLUSTER_M = CFG_MULTICAST_B, CLUSTER_N = CFG_MULTICAST_A, CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr bool FLOAT_OUT = CFG_FLOAT_OUT;

constexpr int TEAM_WARPGROUPS = TILE_M > 64 ? 2 : 1, WARPGROUP_M = TILE_M / TEAM_WARPGROUPS;
constexpr int MATH_WARPGROUPS = TEAMS * TEAM_WARPGROUPS, THREADS = 128 * (MATH_WARPGROUPS + 1);

// The producer hands its spare registers to the math warpgroups. With one of those, all have the most anyway.
constexpr int PRODUCER_REGISTERS = MATH_WARPGROUPS == 4 ? 32 : 40;
constexpr int MATH_REGISTERS = MATH_WARPGROUPS == 4 ? 112 : 232;

#if CFG_IN_FLIGHT
using Gmma = RollingGmma<WARPGROUP_M, TILE_N, TILE_K, CFG_IN_FLIGHT>;
#else
using Gmma = ScaledGmmaFP8_TN<WARPGROUP_M, TILE_N, TILE_K, CFG_BATCH_M, CFG_BATCH_N, CFG_PIPE_M, CFG_PIPE_N>;
#endif
using Scheduler = TileScheduler<TILE_M, TILE_N, CLUSTER_M, CLUSTER_N, CFG_ROW_RASTER>;

struct Problem {
  Extent extent;
  const float* v;
  void* out;
  i64 v_group, v_row, v_block, out_row;  // strides, in elements
  int k_blocks;
  int a_rows;       // that TMA loads of a tile
  int tma_columns;  // TMA may store the tiles that end at or before this column
  int holds_next;   // whether the next launch must wait for this one's end
};

// A warp stores its 16 rows of an atom as boxes of 32 or 64 bf16 columns, each swizzled over its width.
// It has a ring of BOXES of them.
constexpr int BOXES = CFG_BOXES, BOX_COLUMNS = CFG_BOX_COLUMNS, BOX_BYTES = 16 * BOX_COLUMNS * 2;

// A box of U has 4 spare rows (see load_scales), and starts on a multiple of 128 bytes.
constexpr int U_BOXES = ceil_div(TILE_M, 128), U_BOX_ROWS = TILE_M / U_BOXES + 4, U_PITCH = 160;

struct Shared {
  u8 a[STAGES][TILE_M * TILE_K];
  u8 b[STAGES][TILE_N * TILE_K];
  u8 boxes[4 * MATH_WARPGROUPS][FLOAT_OUT ? 32 : BOXES * BOX_BYTES];
  struct alignas(128) {
    float u[(U_BOXES - 1) * U_PITCH + U_BOX_ROWS], v[4];
    u64 full, empty;
  } stage[STAGES];
  u64 turn[MATH_WARPGROUPS];
};
static_assert(sizeof(Shared) <= CFG_SHARED_BYTES, "the launcher asks for too little shared memory");
static_assert(Gmma::V_COUNT <= 4 && (TEAMS == 1 || TEAMS == 2));

extern __shared__ __align__(1024) Shared shared[];

// A place in the ring.
struct Cursor {
  u32 stage = 0, parity = 0;

  INLINE Barrier full() const { return {shared_address(&shared->stage[stage].full)}; }
  INLINE Barrier empty() const { return {shared_address(&shared->stage[stage].empty)}; }
  INLINE void next() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  INLINE void skip(u32 count) {
    parity ^= (stage + count) / STAGES & 1;
    stage = (stage + count) % STAGES;
  }
};

INLINE int cluster_x() { return blockIdx.x % CLUSTER % CLUSTER_M; }
INLINE int cluster_y() { return blockIdx.x % CLUSTER / CLUSTER_M; }

// This block's tiles number first, first + stride, and so on.
struct Tiles {
  const Problem& problem;
  int index, step;
  Scheduler scheduler;
  Tile now;

  INLINE Tiles(const Problem& problem, int first, int stride) : problem(problem) {
    const int clusters = gridDim.x / CLUSTER;
    step = stride * clusters, index = blockIdx.x / CLUSTER + first * clusters;
  }
  INLINE bool find() { return scheduler.find(problem.extent, index, cluster_x(), cluster_y(), now); }
  INLINE void advance() { index += step; }
};

template <class Work>
INLINE void for_each_tile(const Problem& problem, int first, int stride, Work work) {
  for (Tiles tiles(problem, first, stride); tiles.find(); tiles.advance()) work(tiles.now);
}

// One thread for A, for B, or for both. That of B announces all the bytes, U's too. Blocks that share an operand
// each load a part of it, and multicast that to all of them.
template <bool LOADS_A, bool LOADS_B>
INLINE void load_operands(const TensorMap& map_a, const TensorMap& map_b, const Problem& problem) {
  const int a_part = cluster_y() * (TILE_M / CLUSTER_N), b_part = cluster_x() * (TILE_N / CLUSTER_M);
  const u16 share_a = (1 | 1 << CLUSTER_M) << cluster_x(), share_b = 3 << cluster_y() * CLUSTER_M;
  Cursor at;
  for_each_tile(problem, 0, 1, [&](const Tile& tile) {
    for (int k = 0; k < problem.k_blocks; ++k, at.next()) {
      at.empty().wait(at.parity ^ 1);
      if (LOADS_B) at.full().arrive_and_expect((problem.a_rows + TILE_N) * TILE_K + U_BOXES * U_BOX_ROWS * 4);
      const u32 a = shared_address(shared->a[at.stage]) + a_part * TILE_K;
      const u32 b = shared_address(shared->b[at.stage]) + b_part * TILE_K;
      if (LOADS_A && CLUSTER_N > 1) tma_multicast(a, map_a, k * TILE_K, tile.row + a_part, 0, at.full(), share_a);
      else if (LOADS_A) tma_load(a, map_a, k * TILE_K, tile.row, 0, at.full());
      if (LOADS_B && CLUSTER_M > 1) tma_multicast(b, map_b, k * TILE_K, tile.column + b_part, tile.group, at.full(), share_b);
      else if (LOADS_B) tma_load(b, map_b, k * TILE_K, tile.column, tile.group, at.full());
    }
  });
  _Pragma("unroll 1") for (int i = 0; i < STAGES; ++i, at.next()) at.empty().wait(at.parity ^ 1);  // bounds the math warps' waits
}

// One thread of another warp. U comes by TMA, from the multiple of 4 rows at or before the tile's first,
// since a group may start anywhere. V comes word by word; its rows past the edge are never used.
INLINE void load_scales(const TensorMap& map_u, const Problem& problem) {
  Cursor at;
  for_each_tile(problem, 0, 1, [&](const Tile& tile) {
    const float* v[Gmma::V_COUNT];
    UNROLL for (int i = 0; i < Gmma::V_COUNT; ++i) {
      const int row = min(tile.column / SCALE_BLOCK + i, (problem.extent.n - 1) / SCALE_BLOCK);
      v[i] = problem.v + tile.group * problem.v_group + row * problem.v_row;
    }
    for (int k = 0; k < problem.k_blocks; ++k, at.next()) {
      auto& stage = shared->stage[at.stage];
      at.empty().wait(at.parity ^ 1);
      // A warp's arrival can overtake its loads of U, and so can TMA, while stores to global memory hold them up.
      fence_for_async();
      UNROLL for (int i = 0; i < U_BOXES; ++i)
        tma_load(shared_address(stage.u + i * U_PITCH), map_u, (tile.row & ~3) + i * 128, k, 0, at.full());
      UNROLL for (int i = 0; i < Gmma::V_COUNT; ++i) {
        copy_word(shared_address(stage.v + i), v[i]);
        v[i] += problem.v_block;
      }
      at.full().arrive_after_copies();
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A warp's 16 rows of an atom, straight from its registers, with every element checked against the edges.
INLINE void store_guarded(Gmma::Atom& atom, const Problem& problem, int row, int row_end, int column) {
  const int lane = threadIdx.x % 32, first = column + lane % 4 * 2, room = problem.extent.n - first;
  UNROLL for (int half = 0; half < 2; ++half) {
    const int r = row + lane / 4 + 8 * half;
    if (r >= row_end) continue;
    u8* to = static_cast<u8*>(problem.out) + (r * problem.out_row + first) * (FLOAT_OUT ? 4 : 2);
    const bool paired = u64(to) % (FLOAT_OUT ? 8 : 4) == 0;
    UNROLL for (int c = 0; c < Gmma::OP_N; c += 8) {
      const float low = atom[c / 2 + 2 * half], high = atom[c / 2 + 2 * half + 1];
      if constexpr (FLOAT_OUT) {
        float* pair = reinterpret_cast<float*>(to) + c;
        if (paired && c + 1 < room) {
          *reinterpret_cast<float2*>(pair) = {low, high};
        } else {
          if (c < room) pair[0] = low;
          if (c + 1 < room) pair[1] = high;
        }
      } else {
        u16* pair = reinterpret_cast<u16*>(to) + c;
        const u32 both = to_bf16x2(low, high);
        if (paired && c + 1 < room) {
          *reinterpret_cast<u32*>(pair) = both;
        } else {
          if (c < room) pair[0] = both;
          if (c + 1 < room) pair[1] = both >> 16;
        }
      }
    }
  }
}

// The same rows through shared memory and TMA, which clips them at the edges of the whole output.
INLINE void store_by_tma(Gmma::Atom& atom, const TensorMap& map_out, int warp, u32& next_box, int row, int column) {
  const u32 lane = threadIdx.x % 32;
  UNROLL for (int first = 0; first < Gmma::OP_N; first += BOX_COLUMNS) {
    const u32 box = shared_address(shared->boxes[warp]) + next_box * BOX_BYTES;
    next_box = next_box + 1 == BOXES ? 0 : next_box + 1;
    if (lane == 0) tma_store_wait<BOXES - 1>();
    __syncwarp();
    UNROLL for (int c = 0; c < BOX_COLUMNS; c += 16) {
      const u32 r = lane % 16, chunk = (c / 8 + lane / 16) ^ (BOX_COLUMNS == 64 ? r % 8 : r / 2 % 4);
      const float* d = atom + (first + c) / 2;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(box + r * 2 * BOX_COLUMNS + chunk * 16),
                   "r"(to_bf16x2(d[0], d[1])), "r"(to_bf16x2(d[2], d[3])), "r"(to_bf16x2(d[4], d[5])),
                   "r"(to_bf16x2(d[6], d[7]))
                   : "memory");
    }
    fence_for_async();
    __syncwarp();
    if (lane == 0) tma_store(map_out, column + first, row, box), tma_store_commit();
  }
}

INLINE void store(Gmma::Atom& atom, const TensorMap& map_out, const Problem& problem, const Tile& tile, int warp,
                  u32& next_box, int row, int column) {
  if (row >= tile.row_end || column >= problem.extent.n) return;
  const bool clear_of_next_group = row + 16 <= tile.row_end || tile.row_end == problem.extent.m;
  if (!FLOAT_OUT && clear_of_next_group && column + Gmma::OP_N <= problem.tma_columns)
    store_by_tma(atom, map_out, warp, next_box, row, column);
  else
    store_guarded(atom, problem, row, tile.row_end, column);
}

// Every block of the cluster writes into a stage, so each must hear that it is free.
INLINE void release(Cursor stage) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
  if (CLUSTER == 1 && lane == 0) stage.empty().arrive();
  if (CLUSTER > 1 && lane < CLUSTER) stage.empty().arrive_in_block(lane);
}

// Of a thread's first row, in a stage's U.
INLINE int u_index(const Tile& tile, int warp_row) {
  return warp_row / 128 * U_PITCH + warp_row % 128 + (tile.row & 3) + threadIdx.x % 32 / 4;
}

#if CFG_IN_FLIGHT
INLINE void multiply_tiles(const TensorMap& map_out, const Problem& problem, int warp) {
  const int first_row = warp / 4 * WARPGROUP_M, warp_row = first_row + warp % 4 * 16;
  const auto a = Gmma::Operand::at(shared_address(shared->a) + first_row * TILE_K);
  const auto b = Gmma::Operand::at(shared_address(shared->b));

  Cursor at, oldest;
  u32 next_box = 0;
  Tiles tiles(problem, 0, 1);
  for (bool more = tiles.find(); more;) {
    const Tile tile = tiles.now;
    const int first_u = u_index(tile, warp_row);
    bool ready = false;
    Gmma::multiply(
        problem.k_blocks, u32(tile.column) % SCALE_BLOCK, [&] { ready = at.full().test(at.parity); },
        [&] {
          // A trap in this wait would cost the warp its extra registers. The loaders bound it instead, since they
          // wait for every stage's release.
          if (!ready) at.full().wait_unbounded(at.parity);
          ready = false;
          const auto& stage = shared->stage[at.stage];
          Gmma::Block block = {a.plus(at.stage * TILE_M * TILE_K), b.plus(at.stage * TILE_N * TILE_K)};
          UNROLL for (int i = 0; i < 2 * Gmma::DOWN; ++i) block.u[i / 2][i % 2] = stage.u[first_u + i / 2 * 64 + i % 2 * 8];
          UNROLL for (int i = 0; i < Gmma::V_COUNT; ++i) block.v[i] = stage.v[i];
          at.next();
          return block;
        },
        [&] { release(oldest), oldest.next(); },
        [&] {
          tiles.advance(), more = tiles.find();
          return TEAM_WARPGROUPS == 1 || tile.row + first_row < tile.row_end;
        },
        [&](Gmma::Atom& atom, int row, int column) {
          store(atom, map_out, problem, tile, warp, next_box, tile.row + warp_row + row, tile.column + column);
        });
  }
  if (threadIdx.x % 32 == 0) tma_store_wait<0>();
}
#else
INLINE void multiply_tiles(const TensorMap& map_out, const Problem& problem, int warp) {
  const int warpgroup = warp / 4, team = warpgroup / TEAM_WARPGROUPS, lane = threadIdx.x % 32;
  const int first_row = warpgroup % TEAM_WARPGROUPS * WARPGROUP_M, warp_row = first_row + warp % 4 * 16;
  const Barrier my_turn{shared_address(&shared->turn[warpgroup])};
  const Barrier other_turn{shared_address(&shared->turn[(warpgroup + TEAM_WARPGROUPS) % MATH_WARPGROUPS])};
  const auto a = Gmma::Operand::at(shared_address(shared->a) + first_row * TILE_K);
  const auto b = Gmma::Operand::at(shared_address(shared->b));

  Cursor at;
  at.skip(team * problem.k_blocks);
  u32 next_box = 0;
  u32 turn_parity = team ^ 1;  // a wait for parity 1 passes on a fresh barrier, so team 0 goes first
  for_each_tile(problem, team, TEAMS, [&](const Tile& tile) {
    Gmma::AccumC accum = {};
    // A parity tells only two laps of the ring apart. So a team may look at its first stage only after the
    // other has seen its own last one full.
    if (TEAMS > 1) my_turn.wait(turn_parity), turn_parity ^= 1;
    auto a_now = a.plus(at.stage * TILE_M * TILE_K), b_now = b.plus(at.stage * TILE_N * TILE_K);
    const int first_u = u_index(tile, warp_row);
    bool ready = false;
    _Pragma("unroll 1") for (int left = problem.k_blocks; left > 0; --left) {
      const Cursor now = at;
      if (!ready) now.full().wait(now.parity);
      Gmma::multiply(
          accum, a_now, b_now, u32(tile.column) % SCALE_BLOCK,
          [&](Gmma::FragU& u, Gmma::FragV& v) {
            Gmma::load_u(u, shared->stage[now.stage].u + first_u);
            UNROLL for (int i = 0; i < Gmma::V_COUNT; ++i) v[i] = shared->stage[now.stage].v[i];
            if (TEAMS > 1 && left == 1 && lane == 0) other_turn.arrive();
            // The next lap's set-up goes here, where the warp would otherwise just wait for its products.
            at.next();
            a_now = a_now.plus(at.stage ? TILE_M * TILE_K : (1 - STAGES) * TILE_M * TILE_K);
            b_now = b_now.plus(at.stage ? TILE_N * TILE_K : (1 - STAGES) * TILE_N * TILE_K);
            ready = at.full().test(at.parity);
          },
          [&] { release(now); });
    }
    at.skip((TEAMS - 1) * problem.k_blocks);

    Gmma::for_each_atom(accum, [&](Gmma::Atom& atom, int row, int column) {
      store(atom, map_out, problem, tile, warp, next_box, tile.row + warp_row + row, tile.column + column);
    });
  });
  if (lane == 0) tma_store_wait<0>();
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if CFG_MULTICAST_A * CFG_MULTICAST_B > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
    gemm_fp8(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_b,
             const __grid_constant__ TensorMap map_u, const __grid_constant__ TensorMap map_out,
             const __grid_constant__ Problem problem) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler it is uniform
  if (threadIdx.x == 0) {
    prefetch(map_a);
    prefetch(map_b);
    prefetch(map_u);
    for (Cursor at; !at.parity; at.next()) {
      at.full().init(2);  // the operands' loader, and the scales'
      at.empty().init(4 * TEAM_WARPGROUPS * CLUSTER);
    }
    for (u64& turn : shared->turn) Barrier{shared_address(&turn)}.init(4);
    publish_barriers();
  }
  if (CLUSTER > 1) cluster_sync();
  else __syncthreads();
  if (problem.holds_next) asm volatile("griddepcontrol.wait;" ::: "memory");
  else await_earlier_launch();

  if (warp >= 4 * MATH_WARPGROUPS) {
    if constexpr (MATH_WARPGROUPS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    constexpr bool APART = TILE_N == 32;  // one thread cannot start the loads as fast as such tiles use them
    if (warp % 4 == 0 && elect_one()) load_operands<!APART, true>(map_a, map_b, problem);
    if (APART && warp % 4 == 2 && elect_one()) load_operands<true, false>(map_a, map_b, problem);
    if (warp % 4 == 1 && elect_one()) load_scales(map_u, problem);
  } else {
    if constexpr (MATH_WARPGROUPS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MATH_REGISTERS));
    multiply_tiles(map_out, problem, warp);
  }
  if (CLUSTER > 1) cluster_sync();  // a block must outlive its partners' arrivals on its barriers
}
