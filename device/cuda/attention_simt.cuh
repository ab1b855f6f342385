// Attention's products with no tensor cores. Lane 8r + j is row r and column j.
#pragma once
#include "attention_lanes.cuh"

class Simt : public Lanes<1, 8> {
 public:
  static constexpr bool ALWAYS_EXACT = true;
  // Products of f16 cannot underflow. So the +0 from which a score starts may as well be added last, with the mask.
  static constexpr bool ZERO_LAST = QUANTISED && !BFLOAT;

  // x·y for each of a lane's dimensions. A quantised cache rounds each product to T.
  class Products {
   public:
    INLINE void set(int i, u32 of_x, u32 of_y) { x[i] = QUANTISED ? mul_pair(of_x, of_y) : of_x, y[i] = of_y; }
    INLINE float at(int i) const { return QUANTISED ? element(x, i) : mul_ftz(element(x, i), element(y, i)); }
    INLINE float added(int i, float total) const {
      return QUANTISED ? add_ftz(total, at(i)) : fma_ftz(element(x, i), element(y, i), total);
    }

   private:
    u32 x[DIMS / 2], y[DIMS / 2];

    INLINE static float element(const u32 (&pairs)[DIMS / 2], int i) {
      return is_high(i) ? high_of(pairs[pair_with(i)]) : low_of(pairs[pair_with(i)]);
    }
  };

  INLINE explicit Simt(const u16* queries) {
    UNROLL for (int h = 0; h < HEADS; ++h)
      UNROLL for (int i = 0; i < DIMS / 2; ++i) q[h][i] = query_pair(queries + head(h) * D, column(), i);
    UNROLL for (int step = 0; step < 4; ++step) keys[step] = Place(token(step ^ column() % 4), column(), false);
  }

  // The scores that this lane owns. It counts steps from its own on, as it does heads.
  INLINE void score(u32 stage, OwnFloats& scores) const {
    float sums[HEADS][4];
    UNROLL for (int step = 0; step < 4; ++step) {
      const Row key = keys[step].read(stage);
      UNROLL for (int h = 0; h < HEADS; ++h) {
        Products products;
        UNROLL for (int i = 0; i < DIMS / 2; ++i) products.set(i, q[h][i], key.pair(i));
        sums[h][step] = ZERO_LAST ? products.at(0) : products.added(0, 0.0f);
        UNROLL for (int i = 1; i < DIMS; ++i) sums[h][step] = products.added(i, sums[h][step]);
      }
    }
    UNROLL for (int h = 0; h < HEADS; ++h)
      sums[h][0] = add_across(add_across(sums[h][0], sums[h][1], 1), add_across(sums[h][2], sums[h][3], 1), 2);
    UNROLL for (int h = 0; h < OWN_HEADS; ++h) scores[h] = add_across(sums[h][0], sums[(h + OWN_HEADS) % HEADS][0], 4);
  }

  // The head in a lane's register h, and its owner's x.
  INLINE static int head(int h) { return head_in(h, column() & 4); }
  template <class X>
  INLINE static X of_head(X x, int h) { return h < OWN_HEADS ? x : __shfl_xor_sync(~0u, x, 4); }

  // The value times one of a pair of weights.
  INLINE static Products weigh(const Row& value, u32 weights, bool high) {
    Products products;
    UNROLL for (int i = 0; i < DIMS / 2; ++i) products.set(i, half_twice(weights, high), value.pair(i));
    return products;
  }

 private:
  u32 q[HEADS][DIMS / 2];
  Place keys[4];
};
