"""Which lane's value stays where lanes of one store write to one place.

`python -m benchmarks.store_order FILE.npz` records it on a GPU, with CuPy. The tests hold the executor to
tests/data/store_order.npz.
"""

import sys

import numpy as np

from zeroulp.conformance.inputs import Draws

PLACES, TRIALS = 128, 192
SPACES = "shared", "global"
STORES = {1: "u8 [%0], %1", 2: "u16 [%0], %1", 4: "u32 [%0], %1"}
STORES |= {8: "v2.u32 [%0], {%1, %1}", 16: "v4.u32 [%0], {%1, %1, %1, %1}"}


def source(space, size):
    """Each block is a trial. A lane stores its number at its place, unless that is negative."""
    address = "__cvta_generic_to_shared(room)" if space == "shared" else "__cvta_generic_to_global(room)"
    room = f"__shared__ __align__(128) unsigned char room[{PLACES * size}]"
    if space == "global":
        room = f"unsigned char* room = scratch + blockIdx.x * {PLACES * size}"
    return f"""
    extern "C" __global__ void probe(const int* places, unsigned char* scratch, unsigned char* stayed) {{
      {room};
      int i = blockIdx.x * 32 + threadIdx.x, place = places[i];
      asm volatile("{{ .reg .pred p; setp.ge.s32 p, %2, 0; @p st.{space}.{STORES[size]}; }}"
                   :: "l"({address} + place * {size}), "r"(threadIdx.x), "r"(place) : "memory");
      __syncthreads();
      stayed[i] = place < 0 ? 255 : ((volatile unsigned char*)room)[place * {size}];
    }}"""


def places():
    """One place for all, runs and strides of lanes, and random groups; some with lanes left out."""
    draws, lanes = Draws("store order"), np.arange(32)
    regular = [f(lanes, 1 << k) for k in range(6) for f in (np.floor_divide, np.mod)]
    rows = []
    for trial in range(TRIALS):
        groups = regular[trial % 12] if trial < 72 else draws.integers((32,), 0, trial % 12)
        spread = draws.integers((32,), 0, PLACES - 1) if trial // 12 % 3 else lanes
        is_idle = draws.integers((32,), 0, 2) == 0 if trial // 36 % 2 else False
        rows.append(np.where(is_idle, -1, spread[groups]))
    return np.array(rows, np.int32)


def stayed(compile, xp, space, size):
    scratch, result = xp.zeros(TRIALS * PLACES * size, np.uint8), xp.zeros((TRIALS, 32), np.uint8)
    compile(source(space, size), "probe")((TRIALS,), (32,), (xp.asarray(places()), scratch, result))
    return result


if __name__ == "__main__":
    import cupy

    found = {f"{x}{size}": stayed(cupy.RawKernel, cupy, x, size).get() for x in SPACES for size in STORES}
    gpu = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    np.savez_compressed(sys.argv[1], gpu=gpu, **found)
