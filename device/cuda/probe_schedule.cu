// The GEMM's tile scheduler alone. dump is [count, blocks of a cluster, 3]: group, first row, first column.
// Past the last tile it holds -1.
#include "tile_scheduler.cuh"

extern "C" __global__ void schedule(const int* offsets, int groups, int m, int n, int log_band, int count,
                                    int* dump) {
  const Extent extent{offsets, groups, m, n, log_band};
  TileScheduler<CFG_TILE_M, CFG_TILE_N, CFG_MULTICAST_B, CFG_MULTICAST_A, CFG_ROW_RASTER> scheduler;
  for (int index = blockIdx.x; index < count; index += gridDim.x) {
    Tile tile;
    if (!scheduler.find(extent, index, threadIdx.x % CFG_MULTICAST_B, threadIdx.x / CFG_MULTICAST_B, tile))
      tile = {-1, -1, -1, -1};
    int* to = dump + (index * blockDim.x + threadIdx.x) * 3;
    to[0] = tile.group, to[1] = tile.row, to[2] = tile.column;
  }
}
