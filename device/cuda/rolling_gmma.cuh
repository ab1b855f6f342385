// The product of `scaled_gmma.cuh`, as a pipeline that rolls along all of K with IN_FLIGHT products under way.
//
// The tensor cores idle from the end of a product until its registers are free for the next. While they are busy,
// a barrier or a load from shared memory answers slowly. So each loop keeps those answers off the path from one
// product to the next. Moving one line can cost a tenth of the speed, and a rewrite that only makes ptxas order
// its instructions otherwise a thirtieth: time any change with benchmarks/tune_gemm_fp8.py.
#pragma once
#include "scaled_gmma.cuh"

template <int TILE_M, int TILE_N, int TILE_K, int IN_FLIGHT>
struct RollingGmma {
  static constexpr int OP_M = 64, OP_N = TILE_N == 256 ? 128 : TILE_N, OP_K = 32;
  static constexpr int ACROSS = TILE_N / OP_N, DOWN = TILE_M / OP_M, ATOMS = DOWN * ACROSS;
  static_assert(IN_FLIGHT == 1 || ATOMS == 1, "only a tile of one atom has registers for two products");

  using Columns = ScaleColumns<TILE_N>;
  static constexpr int V_COUNT = Columns::COUNT;
  using Operand = Descriptor<TILE_K>;
  using Atom = float[OP_N / 2];

  // TILE_K of K, and a thread's scales for it.
  struct Block {
    Operand a, b;
    float u[DOWN][2], v[V_COUNT];
  };

  // `acquire()` waits for the next block, `peek()` asks early whether it has come, and `release()`
  // frees the oldest. `finish(atom, row, column)` gets each finished atom. `meanwhile()` runs under the first
  // product. If it says that no output is wanted, the tensor cores are left to the other warpgroup.
  template <class Peek, class Acquire, class Release, class Meanwhile, class Finish>
  INLINE static void multiply(int blocks, int lead, Peek peek, Acquire acquire, Release release, Meanwhile meanwhile,
                              Finish finish) {
    Block now = acquire();
    Atom product;
    issue(product, now, 0);
    if (!meanwhile()) {
      wgmma_wait<0>();
      release();
      _Pragma("unroll 1") while (--blocks) acquire(), release();
      return;
    }

    Atom accum[ATOMS] = {};
    const auto land = [&](Atom& last, int atom) {
      wgmma_wait<0>();
      if (atom == ATOMS - 1) release();
      scale(accum[atom], last, now, atom, lead);
    };
    if constexpr (IN_FLIGHT == 2) {
      // ptxas serialises the products unless each wait follows its newest product within one lap of the loop.
      Atom other;
      const auto overtake = [&](Atom& finishing, Atom& starting) {
        const Block next = acquire();
        issue(starting, next, 0);
        wgmma_wait<1>();
        release();
        scale(accum[0], finishing, now, 0, lead);
        now = next;
      };
      _Pragma("unroll 1") for (; blocks > 2; blocks -= 2) overtake(product, other), overtake(other, product);
      if (blocks == 2) overtake(product, other), land(other, 0);
      else land(product, 0);
      finish(accum[0], 0, 0);
    } else if constexpr (ATOMS == 1) {
      _Pragma("unroll 1") while (--blocks) {
        peek();
        land(product, 0);
        issue(product, now = acquire(), 0);
      }
    } else {
      _Pragma("unroll 1") while (--blocks) {
        UNROLL for (int atom = 0; atom < ATOMS - 1; ++atom) land(product, atom), issue(product, now, atom + 1);
        const Block next = acquire();
        wgmma_wait<0>();
        scale(accum[ATOMS - 1], product, now, ATOMS - 1, lead);
        issue(product, now = next, 0);
        release();
      }
    }
    if constexpr (IN_FLIGHT == 1) {
      UNROLL for (int atom = 0; atom < ATOMS; ++atom) {
        land(product, atom);
        if (atom < ATOMS - 1) issue(product, now, atom + 1);
        finish(accum[atom], atom / ACROSS * OP_M, atom % ACROSS * OP_N);
      }
    }
  }

 private:
  INLINE static void issue(Atom& product, const Block& block, int atom) {
    const Operand a = block.a.plus(atom / ACROSS * OP_M * TILE_K), b = block.b.plus(atom % ACROSS * OP_N * TILE_K);
    wgmma_fence();
    UNROLL for (int k = 0; k < TILE_K; k += OP_K) wgmma(product, a.plus(k).bits(), b.plus(k).bits(), k > 0);
    wgmma_commit();
  }

  INLINE static void scale(Atom& to, Atom& from, const Block& block, int atom, int lead) {
    pin(from);
    UNROLL for (int i = 0; i < OP_N / 2; ++i) {
      const float v = Columns::of(block.v, lead, atom % ACROSS * OP_N + i / 4 * 8);
      to[i] = fma_ftz(mul_ftz(block.u[atom / ACROSS][i / 2 % 2], v), from[i], to[i]);
    }
    pin(to);
  }
};
