// The streams' outputs. A lane keeps its own row and column, and the Math makes each product.
#pragma once
#include "attention_lanes.cuh"

template <class Math>
class MultipliedOutputs {
 public:
  INLINE void add(const Math& math, u32 stage, const OwnFloats& own_rescale, const OwnWeights& own_weights) {
    float rescale[HEADS];
    u32 weights[HEADS][2];
    UNROLL for (int h = 0; h < HEADS; ++h) {
      rescale[h] = Math::of_head(own_rescale[h % OWN_HEADS], h);
      UNROLL for (int i = 0; i < 2; ++i) weights[h][i] = Math::of_head(own_weights[h % OWN_HEADS][i], h);
    }
    UNROLL for (int step = 0; step < 4; ++step) {
      const Row value = values.read(stage, 4 * step);
      UNROLL for (int h = 0; h < HEADS; ++h) {
        const auto products = math.weigh(value, weights[h][step / 2], step % 2);
        UNROLL for (int i = 0; i < DIMS; ++i)  // the rescaling is fused with the first term
          output[h][i] = step ? products.added(i, output[h][i]) : fma_ftz(output[h][i], rescale[h], products.at(i));
      }
    }
  }

  // The warp's share of the merge.
  INLINE void sum_rows(const OwnFloats& own_factors, float (&to)[HEADS][D]) const {
    UNROLL for (int h = 0; h < HEADS; ++h) {
      const float factor = Math::of_head(own_factors[h % OWN_HEADS], h);
      UNROLL for (int i = 0; i < DIMS; ++i) {
        const float x = Math::sum_of_rows(mul_ftz(output[h][i], factor));
        if (Math::row() == 0) to[Math::head(h)][dimension(Math::column(), i)] = x;
      }
    }
  }

 private:
  const Place values{Math::token(0), Math::column(), true};
  float output[HEADS][DIMS] = {};
};
