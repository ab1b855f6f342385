// One matrix instruction of any operand and accumulator type: d = c + a·bᵀ for 64 rows of a and 8 of b.
//
// CFG_INSTRUCTION is its name, CFG_WORDS the 32-bit words in a row of an operand, and CFG_SUMS the accumulator
// registers of a thread: 4 of f32, or 2 of paired f16. A wgmma also has CFG_MODIFIERS, which follow its operands.
#include "numerics.cuh"

#if CFG_SUMS == 4
#define SUMS "{%0, %1, %2, %3}"
#else
#define SUMS "{%0, %1}"
#endif

#ifdef CFG_MODIFIERS
#include "async_copy.cuh"

// b goes through shared memory unswizzled, as two matrices of 8 rows by 16 bytes.
INLINE void multiply(u32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  __shared__ __align__(128) u32 matrices[2][32];
  if (threadIdx.x < 32) matrices[0][threadIdx.x] = b[0], matrices[1][threadIdx.x] = b[1];
  fence_for_async();
  __syncthreads();
  constexpr u64 PITCH = sizeof matrices[0] >> 4;
  const u64 descriptor = (shared_address(matrices) & 0x3FFFF) >> 4 | PITCH << 16 | PITCH << 32;
  asm volatile("wgmma.fence.sync.aligned;\n"
               CFG_INSTRUCTION " " SUMS ", {%4, %5, %6, %7}, %8, 1, " CFG_MODIFIERS ";\n"
               "wgmma.commit_group.sync.aligned;\n"
               "wgmma.wait_group.sync.aligned 0;"
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor)
               : "memory");
}
#else
#if CFG_WORDS == 8
#define OPERANDS "{%4, %5, %6, %7}, {%8, %9}"
#else
#define OPERANDS "{%4, %5}, {%8}"
#endif

INLINE void multiply(u32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  asm volatile(CFG_INSTRUCTION " " SUMS ", " OPERANDS ", " SUMS ";"
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif

// A block of four warps for each problem. A warp has 16 rows, in the same fragments for both instructions.
extern "C" __global__ void one_step(const u32 (*a)[CFG_WORDS], const u32 (*b)[CFG_WORDS],
                                    const u32 (*c)[2 * CFG_SUMS], u32 (*d)[2 * CFG_SUMS]) {
  constexpr int PAIR = CFG_SUMS / 2;  // the words of two neighbouring sums
  const int quad = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
  const int row = blockIdx.x * 64 + threadIdx.x / 32 * 16 + quad;
  u32 of_a[4] = {}, of_b[2] = {}, sums[4] = {};
  UNROLL for (int i = 0; i < CFG_WORDS / 2; ++i) of_a[i] = a[row + i % 2 * 8][place + i / 2 * 4];
  UNROLL for (int i = 0; i < CFG_WORDS / 4; ++i) of_b[i] = b[blockIdx.x * 8 + quad][place + i * 4];
  UNROLL for (int i = 0; i < CFG_SUMS; ++i) sums[i] = c[row + i / PAIR * 8][place * PAIR + i % PAIR];
  multiply(sums, of_a, of_b);
  UNROLL for (int i = 0; i < CFG_SUMS; ++i) d[row + i / PAIR * 8][place * PAIR + i % PAIR] = sums[i];
}
