// The order in which a persistent grid takes the tiles of a dense or grouped GEMM.
//
// It is the v5 ticket order with the idle tickets left out. What remains is dealt to the clusters in turn,
// so the load is even without an atomic counter, and each warp can work out its tiles alone.
#pragma once
#include "numerics.cuh"

struct Extent {
  const int* offsets;  // null for a dense problem, which is one group
  int groups, m, n;
  int log_band;  // tiles are walked in bands 2^log_band wide
};

struct Tile {
  int group, row, row_end, column;  // row_end is the group's; a partner with no work lies past it or past N
};

template <int TILE_M, int TILE_N, int CLUSTER_M, int CLUSTER_N, bool ROW_RASTER>
class TileScheduler {
 public:
  // Finds the work of block (x, y) of a cluster. `index` must not fall from one call to the next.
  INLINE bool find(const Extent& extent, int index, int x, int y, Tile& tile) {
    const int across = ceil_div(extent.n, TILE_N * CLUSTER_N);
    int down;
    while (index - first_index >= (down = ceil_div(row_end - row, TILE_M * CLUSTER_M)) * across) {
      if (group + 1 >= extent.groups) return false;
      first_index += down * across;
      ++group;
      // Clamped, since the host may not have checked them.
      row = extent.offsets ? min(max(extent.offsets[group], row_end), extent.m) : 0;
      row_end = extent.offsets ? min(max(extent.offsets[group + 1], row), extent.m) : extent.m;
    }
    const u32 banded = ROW_RASTER ? down : across, along = ROW_RASTER ? across : down;
    const u32 local = index - first_index;
    const u32 band_start = (local >> extent.log_band) / along << extent.log_band;
    const u32 width = min(1u << extent.log_band, banded - band_start), rest = local - band_start * along;
    const int in_band = band_start + rest % width, step = rest / width;
    const int i = ROW_RASTER ? in_band : step, j = ROW_RASTER ? step : in_band;
    tile = {group, row + (i + x * down) * TILE_M, row_end, (j + y * across) * TILE_N};
    return true;
  }

 private:
  int group = -1, first_index = 0, row = 0, row_end = 0;
};
