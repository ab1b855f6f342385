// The warp-level matrix instructions of sm_80 and later. Each multiplies 16 rows of A by 8 of B over 32 bytes of K.
#pragma once
#include "numerics.cuh"

#define MMA_ATOM(NAME, TYPE, CONSTRAINT, INSTRUCTION)                                                  \
  struct NAME {                                                                                        \
    using Accumulator = TYPE;                                                                          \
    INLINE static void multiply(TYPE (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {                     \
      asm volatile("mma.sync.aligned." INSTRUCTION                                                     \
                   " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                  \
                   : CONSTRAINT(d[0]), CONSTRAINT(d[1]), CONSTRAINT(d[2]), CONSTRAINT(d[3])            \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                    \
    }                                                                                                  \
  };

MMA_ATOM(MmaF16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
MMA_ATOM(MmaBF16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
MMA_ATOM(MmaI8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")

// Lanes 8i to 8i + 7 each give the address of one 16-byte row of matrix i.
INLINE void ldmatrix(u32 (&d)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
               : "r"(address)
               : "memory");
}
