// The streams' outputs over a 4-bit cache, with the bits of `MultipliedOutputs` in fewer instructions.
//
// A token of 4-bit codes has only 16 products with a weight. Its row works those out, for two heads at a time, and
// they are then looked up in shared memory. Such a table fills the banks, and half a warp reads at once. So lanes 16u
// to 16u + 15 take rows 2u and 2u + 1, with a word of codes each: D is 128, and HEADS is even.
#pragma once
#include "attention_simt.cuh"

class LookedUpOutputs {
 public:
  INLINE void add(const Simt&, u32 stage, const OwnFloats& own_rescale, const OwnWeights& own_weights) {
    u32 values[4], words[4][2];  // read before the tables are written, which the compiler takes for a hazard
    UNROLL for (int step = 0; step < 4; ++step) {
      const u32 scale_zero = in_shared<u32>(params + stage + 4 * step * sizeof(uint2));
      values[step] = fma_pair(own_codes, half_twice<false>(scale_zero, false), half_twice<false>(scale_zero, true));
      UNROLL for (int k = 0; k < 2; ++k) words[step][k] = in_shared<u32>(codes + stage + (4 * step + k) * ROW_BYTES);
    }
    UNROLL for (int h = 0; h < HEADS; h += 2) write_tables(h, values, own_weights);
    __syncwarp();
    UNROLL for (int k = 0; k < 2; ++k) {
      float rescale[HEADS];
      UNROLL for (int h = 0; h < HEADS; ++h) rescale[h] = of_row(own_rescale, h, k);
      UNROLL for (int step = 0; step < 4; ++step) {
        const u32 word = words[step][k];
        const u32 offsets[2] = {word << 3 & 0x78787878, word >> 1 & 0x78787878};
        UNROLL for (int i = 0; i < 8; ++i) {
          const u32 entry = pick_bytes(offsets[i % 2], tables, 0x7650 + i / 2);
          UNROLL for (int h = 0; h < HEADS; h += 2) {
            const float2 both = in_shared<float2>(entry + table(h, 4 * step + k));
            auto add = [&](int head, float x) {
              float& sum = output[head][k][i];
              sum = step ? add_ftz(sum, x) : fma_ftz(sum, rescale[head], x);
            };
            add(h, both.x), add(h + 1, both.y);
          }
        }
      }
    }
  }

  INLINE void sum_rows(const OwnFloats& own_factors, float (&to)[HEADS][D]) const {
    UNROLL for (int h = 0; h < HEADS; ++h) {
      const float factors[2] = {of_row(own_factors, h, 0), of_row(own_factors, h, 1)};
      UNROLL for (int i = 0; i < 8; ++i) {
        const float x = add_ftz(mul_ftz(output[h][0][i], factors[0]), mul_ftz(output[h][1][i], factors[1]));
        const float sum = add_across(x, x, 16);
        if (Simt::row() < 2) to[h][threadIdx.x % 16 * 8 + i] = sum;
      }
    }
  }

 private:
  static constexpr int TABLE_BYTES = 16 * sizeof(float2);
  INLINE static constexpr int table(int h, int token) { return (h / 2 * WARP_TOKENS + token) * TABLE_BYTES; }

  // The tables follow the rings, on a multiple of 256 bytes: an offset takes the place of the address's low byte.
  const u32 tables = kept((ring_address(4) + 255) / 256 * 256 + table(threadIdx.x / 32 * HEADS, Simt::row() & 2));
  const u32 own_entries = kept(tables + threadIdx.x % 16 * sizeof(float4));
  const u32 own_codes = kept(code_pair(2 * Simt::column() | 2 * Simt::column() + 1 << 4 * high_element(0), 0));
  const u32 params = kept(ring_address() + ROWS_BYTES + Simt::row() * sizeof(uint2) + 4);
  const u32 codes = kept(ring_address() + (Simt::row() & 2) * ROW_BYTES + threadIdx.x % 16 * 4);
  float output[HEADS][2][8] = {};

  // Of head h and row 2u + k.
  INLINE static float of_row(const OwnFloats& own, int h, int k) { return from_lane<15>(own[h % OWN_HEADS], 8 * k + h / OWN_HEADS * 4); }

  // This lane's two codes, in the tables of heads h and h + 1 for each of its row's tokens.
  INLINE void write_tables(int h, const u32 (&values)[4], const OwnWeights& own_weights) const {
    UNROLL for (int steps = 0; steps < 2; ++steps) {
      auto weights_of = [&](int head) { return Simt::from_owner(own_weights[head % OWN_HEADS][steps], head); };
      const u32 first = weights_of(h), second = weights_of(h + 1);
      UNROLL for (int step = 2 * steps; step < 2 * steps + 2; ++step) {
        const u32 x = mul_pair(half_twice<false>(first, step % 2), values[step]);
        const u32 y = mul_pair(half_twice<false>(second, step % 2), values[step]);
        in_shared<float4>(own_entries + table(h, 4 * step)) = {low_of(x), low_of(y), high_of(x), high_of(y)};
      }
    }
  }
};
