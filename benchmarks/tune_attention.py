"""Time decode attention's methods, heads and stages, to choose the defaults. Needs a Hopper GPU.

python -m benchmarks.tune_attention
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

from benchmarks.needs import cupy_on_hopper
from zeroulp.conformance.bench.attention import HEADS, problem
from zeroulp.conformance.bench.timing import gpu_seconds
from zeroulp.device.kernels.attention import methods_for


def tune(kv_format, kv_heads):
    _, launch, read = problem(kv_format, kv_heads)
    launches = {
        f"{method}, {heads} heads, {stages} stages": partial(
            launch, method=method, heads_per_block=heads, stages=stages
        )
        for heads, stages in product((2, 4), (2, 3))
        for method in methods_for("f16", kv_format, 128, heads)
        if heads * kv_heads <= HEADS
    }
    with ThreadPoolExecutor() as pool:  # the first launch of each compiles it
        list(pool.map(lambda launch: launch(), launches.values()))
    print(f"{kv_heads} KV heads of {kv_format}")
    for label, seconds in zip(launches, gpu_seconds(list(launches.values())), strict=True):
        print(f"  {read / seconds / 1e9:4.0f} GB/s  {label}")


if __name__ == "__main__":
    cupy_on_hopper()
    for kv_heads, kv_format in product((16, 8), ("f16", "u8", "u4", "e4m3", "e2m1")):
        tune(kv_format, kv_heads)
