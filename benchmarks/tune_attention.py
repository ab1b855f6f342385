"""Time decode attention with each number of stages, to choose the defaults. Needs a GPU.

python -m benchmarks.tune_attention
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from zeroulp.conformance.benchmarks.attention import problem
from zeroulp.conformance.benchmarks.timing import gpu_seconds

STAGES = (2, 3, 4, 5)

if __name__ == "__main__":
    print("GB/s of KV with stages", *STAGES)
    for kv_format in ("f16", "u8", "u4", "e4m3", "e2m1"):
        _, launch, read = problem(kv_format)
        launches = [partial(launch, stages=stages) for stages in STAGES]
        with ThreadPoolExecutor() as pool:  # the first launch of each compiles it
            list(pool.map(lambda launch: launch(), launches))
        print(kv_format, *(round(read / seconds / 1e9) for seconds in gpu_seconds(launches)))
