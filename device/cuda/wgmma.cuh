// The warpgroup matrix instruction, with both operands in shared memory and K as their fast axis.
#pragma once
#include "numerics.cuh"

// An operand whose rows are ROW_BYTES long and swizzled over that width, as TMA writes them.
template <int ROW_BYTES>
struct Descriptor {
  static_assert(ROW_BYTES == 32 || ROW_BYTES == 64 || ROW_BYTES == 128, "no swizzle has this width");
  static constexpr u64 MODE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  static constexpr u64 EIGHT_ROWS = 8 * ROW_BYTES >> 4;

  u32 start;  // in units of 16 bytes; only this word changes, so stepping costs one 32-bit addition

  INLINE static Descriptor at(u32 shared_address) { return {(shared_address & 0x3FFFF) >> 4}; }
  INLINE Descriptor plus(int bytes) const { return {start + (bytes >> 4)}; }
  INLINE u64 bits() const { return start | EIGHT_ROWS << 32 | MODE << 62; }
};

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// WGMMA_TYPES is the part of the instruction's name that follows its N, and WGMMA_MODIFIERS what follows its operands.
#ifdef WGMMA_INTEGERS
using Accumulator = int;
#define WGMMA_IN_OUT "+r"
#define WGMMA_TYPES "k32.s32.s8.s8"
#define WGMMA_TAIL
#else
using Accumulator = float;
#define WGMMA_IN_OUT "+f"
#define WGMMA_TAIL ", " WGMMA_MODIFIERS
#endif
#ifndef WGMMA_TYPES
#define WGMMA_TYPES "k32.f32.e4m3.e4m3"
#define WGMMA_MODIFIERS "1, 1"
#endif

// The compiler takes a wgmma's results as ready at once. This keeps their readers behind the wait.
template <int COUNT>
INLINE void pin(Accumulator (&registers)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : WGMMA_IN_OUT(registers[i])::"memory");
}

// Inline PTX cannot loop over operands, so each width extends the lists of the one before.
#define WGMMA_4(i) WGMMA_IN_OUT(d[i]), WGMMA_IN_OUT(d[i + 1]), WGMMA_IN_OUT(d[i + 2]), WGMMA_IN_OUT(d[i + 3])
#define WGMMA_16(i) WGMMA_4(i), WGMMA_4(i + 4), WGMMA_4(i + 8), WGMMA_4(i + 12)
#define WGMMA_REGISTERS_32 WGMMA_16(0)
#define WGMMA_REGISTERS_64 WGMMA_REGISTERS_32, WGMMA_16(16)
#define WGMMA_REGISTERS_96 WGMMA_REGISTERS_64, WGMMA_16(32)
#define WGMMA_REGISTERS_128 WGMMA_REGISTERS_96, WGMMA_16(48)
#define WGMMA_REGISTERS_160 WGMMA_REGISTERS_128, WGMMA_16(64)
#define WGMMA_REGISTERS_192 WGMMA_REGISTERS_160, WGMMA_16(80)
#define WGMMA_REGISTERS_224 WGMMA_REGISTERS_192, WGMMA_16(96)
#define WGMMA_REGISTERS_256 WGMMA_REGISTERS_224, WGMMA_16(112)
#define WGMMA_NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_NAMES_64 \
  WGMMA_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_NAMES_96 \
  WGMMA_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define WGMMA_NAMES_128 \
  WGMMA_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_NAMES_160 \
  WGMMA_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define WGMMA_NAMES_192 \
  WGMMA_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define WGMMA_NAMES_224 \
  WGMMA_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define WGMMA_NAMES_256 \
  WGMMA_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// d = a·bᵀ, or d += a·bᵀ, for 64 rows of A, N rows of B and 32 bytes of K.
#define WGMMA_ATOM(N, A, B, ACCUMULATE)                                                   \
  INLINE void wgmma(Accumulator (&d)[N / 2], u64 a, u64 b, bool accumulate) {             \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " ACCUMULATE ", 0;\n"                    \
                 "wgmma.mma_async.sync.aligned.m64n" #N WGMMA_TYPES " {" WGMMA_NAMES_##N  \
                 "}, " A ", " B ", p" WGMMA_TAIL "; }"                                    \
                 : WGMMA_REGISTERS_##N                                                    \
                 : "l"(a), "l"(b), "r"(int(accumulate)));                                 \
  }

WGMMA_ATOM(32, "%16", "%17", "%18")
WGMMA_ATOM(64, "%32", "%33", "%34")
WGMMA_ATOM(96, "%48", "%49", "%50")
WGMMA_ATOM(128, "%64", "%65", "%66")
WGMMA_ATOM(160, "%80", "%81", "%82")
WGMMA_ATOM(192, "%96", "%97", "%98")
WGMMA_ATOM(224, "%112", "%113", "%114")
WGMMA_ATOM(256, "%128", "%129", "%130")
