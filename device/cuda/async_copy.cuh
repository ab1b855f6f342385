// Hopper's asynchronous copies, and the barriers that they complete on. Addresses are 32-bit shared ones.
#pragma once
#include "numerics.cuh"

struct alignas(64) TensorMap {
  u8 opaque[128];
};

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

struct Barrier {
  u32 address;

  INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  INLINE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  INLINE void arrive_in_block(u32 cluster_rank) const {
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address), "r"(cluster_rank)
                 : "memory");
  }

  INLINE void arrive_and_expect(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Arrives once this thread's earlier `copy_word` calls have landed.
  INLINE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Never blocks.
  INLINE bool test(u32 parity) const {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address), "r"(parity)
                 : "memory");
    return done;
  }

  INLINE bool try_wait(u32 parity) const {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address), "r"(parity)
                 : "memory");
    return done;
  }

  // Traps after 8 to 13 seconds, so that a bug fails the launch instead of hanging the GPU.
  INLINE void wait(u32 parity) const {
    if (try_wait(parity)) return;
    const u32 start = coarse_time();
    while (!try_wait(parity))
      if (coarse_time() - start > 2) __trap();
  }

  // Only where another thread's `wait` cannot end before this one does.
  INLINE void wait_unbounded(u32 parity) const {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 ::"r"(address), "r"(parity)
                 : "memory");
  }
};

// Makes freshly initialised barriers visible to the copy engine and to the cluster's other blocks.
INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Goes between ordinary accesses to shared memory and later ones by TMA or wgmma: a store before their read,
// and a load before their write.
INLINE void fence_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

INLINE void copy_word(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Every map has three axes: x along a row, y across rows, z across matrices. Outside them a load gives zeros.
INLINE void tma_load(u32 to, const TensorMap& map, int x, int y, int z, Barrier done) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done.address)
               : "memory");
}

// The box lands at the same address, and signals the same barrier, in each block of `rank_mask`.
INLINE void tma_multicast(u32 to, const TensorMap& map, int x, int y, int z, Barrier done, u16 rank_mask) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(z),
               "r"(done.address), "h"(rank_mask)
               : "memory");
}

INLINE void tma_store(const TensorMap& map, int x, int y, u32 from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(x), "r"(y), "r"(0), "r"(from)
               : "memory");
}

INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns when all but the last PENDING of this thread's stores have read their source, which may then be overwritten.
template <int PENDING>
INLINE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
