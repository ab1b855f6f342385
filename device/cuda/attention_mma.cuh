// Attention's products over a quantised f16 cache, on Hopper's tensor cores. Lane 4j + r is row r and column j.
//
// The tensor cores add nothing up here, since they would truncate. One instruction multiplies by a diagonal matrix,
// rounding each product to f16, and a second widens it by the identity. That gives the bits of `Simt` but for two
// things, which the caller watches for: -0 becomes +0, and a product that is not finite spreads NaN, to the other of
// its pair among others.
#pragma once
#include "attention_lanes.cuh"

// The bits of this lane's pair of an 8 × 8 matrix that lie on the diagonal.
INLINE u32 diagonal() { return threadIdx.x % 32 / 8 == threadIdx.x % 4 ? 0xFFFFu << threadIdx.x / 4 % 2 * 16 : 0; }

// Lane 4g + t gives two pairs, and gets each times entries 2t and 2t + 1 of the diagonal.
INLINE float4 times_diagonal(u32 a, u32 b, u32 factors, u32 identity) {
  float4 x;
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%0, %1}, {%2}, {%3, %3};"
      : "+r"(a), "+r"(b)
      : "r"(factors), "r"(0));
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
      : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
      : "r"(a), "r"(b), "r"(identity), "f"(0.0f));
  return x;
}

class Mma : public Lanes<4, 1> {
 public:
  static constexpr bool ALWAYS_EXACT = false, ZERO_LAST = true;

  struct Products {
    float x[DIMS];

    INLINE float at(int i) const { return x[i]; }
    INLINE float added(int i, float total) const { return add_ftz(total, x[i]); }
  };

  // Lanes that are a multiple of four apart share a factor. So for the scores, lane 4g + t takes columns 2t and
  // 2t + 1 of tokens g and g + 8. It counts tokens from t % 2 on, and heads from half t / 2 on.
  INLINE explicit Mma(const u16* queries) {
    const int t = threadIdx.x % 4;
    UNROLL for (int h = 0; h < HEADS; ++h)
      UNROLL for (int side = 0; side < 2; ++side)
        UNROLL for (int i = 0; i < DIMS / 2; ++i)
          q[h][side][i] = query_pair(queries + head_in(h, t / 2) * D, 2 * t + side, i) & diagonal();
    const int first = threadIdx.x % 32 / 4 + t % 2 * 8, own = token(column() % 4);
    keys[0] = Place(first, 2 * t, false), keys[1] = Place(first ^ 8, 2 * t, false);
    holder = kept(own % 8 * 4 + own / 8 + column() / 4 * 2), identity = kept(0x3C003C00 & diagonal());
    UNROLL for (int high = 0; high < 2; ++high)
      onto_diagonal[high] = kept(!diagonal() ? 0x4444 : column() % 2 ? 0x1044 + 0x2200 * high : 0x4410 + 0x22 * high);
  }

  // The scores that this lane owns.
  INLINE void score(u32 stage, OwnFloats& scores) const {
    float sums[HEADS][2];
    UNROLL for (int side = 0; side < 2; ++side) {
      const Row key[2] = {keys[0].read(stage, 0, side), keys[1].read(stage, 0, side)};
      UNROLL for (int h = 0; h < HEADS; ++h) {
        Products products[2];
        UNROLL for (int i = 0; i < DIMS / 2; ++i)
          multiply(q[h][side][i], key[0].pair(i), key[1].pair(i), products[0], i, products[1], i);
        UNROLL for (int n = 0; n < 2; ++n) {
          float sum = products[n].at(0);
          UNROLL for (int i = 1; i < DIMS; ++i) sum = products[n].added(i, sum);
          sums[h][n] = side ? add_ftz(sums[h][n], sum) : sum;
        }
      }
    }
    UNROLL for (int h = 0; h < HEADS; ++h) sums[h][0] = add_across(sums[h][0], sums[h][1], 1);
    UNROLL for (int h = 0; h < OWN_HEADS; ++h)
      scores[h] = add_ftz(__shfl_sync(~0u, sums[h][0], holder), __shfl_sync(~0u, sums[(h + OWN_HEADS) % HEADS][0], holder ^ 2));
  }

  // The head in a lane's register h, and its owner's x. Lanes take their weights from one another, so all count alike.
  INLINE static int head(int h) { return h; }
  template <class X>
  INLINE static X of_head(X x, int h) { return from_owner(x, h); }

  // The value times one of a pair of weights.
  INLINE Products weigh(const Row& value, u32 weights, bool high) const {
    Products products;
    UNROLL for (int i = 0; i < DIMS / 2; i += 2)
      multiply(pick_bytes(weights, 0, onto_diagonal[high]), value.pair(i), value.pair(i + 1), products, i, products, i + 1);
    return products;
  }

 private:
  u32 q[HEADS][2][DIMS / 2];
  Place keys[2];
  u32 holder, identity, onto_diagonal[2];  // a lane with half of this one's score; a matrix; selectors of bytes

  // Pairs a and b, each times the diagonal `factors`, become pair i of `to_a` and pair j of `to_b`.
  INLINE void multiply(u32 factors, u32 a, u32 b, Products& to_a, int i, Products& to_b, int j) const {
    const float4 x = times_diagonal(a, b, factors, identity);
    to_a.x[low_element(i)] = x.x, to_a.x[high_element(i)] = x.y, to_b.x[low_element(j)] = x.z, to_b.x[high_element(j)] = x.w;
  }
};
