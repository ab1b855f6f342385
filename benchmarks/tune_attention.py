"""Time decode attention with each number of heads and stages, to choose the defaults. Needs a GPU.

python -m benchmarks.tune_attention
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

from zeroulp.conformance.benchmarks.attention import problem
from zeroulp.conformance.benchmarks.timing import gpu_seconds

CANDIDATES = list(product((2, 4), (2, 3, 4, 5)))

if __name__ == "__main__":
    print("GB/s of KV with (heads a block, stages)", *CANDIDATES)
    for kv_heads, kv_format in product((16, 8), ("f16", "u8", "u4", "e4m3", "e2m1")):
        _, launch, read = problem(kv_format, kv_heads)
        launches = [partial(launch, heads_per_block=h, stages=s) for h, s in CANDIDATES if h * kv_heads <= 32]
        with ThreadPoolExecutor() as pool:  # the first launch of each compiles it
            list(pool.map(lambda launch: launch(), launches))
        print(kv_heads, kv_format, *(round(read / seconds / 1e9) for seconds in gpu_seconds(launches)))
