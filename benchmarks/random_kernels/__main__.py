"""Record random kernels on an H100, or compare the executor with such a recording.

python -m benchmarks.random_kernels record FILE.json.xz --first-seed 0 [--outputs FILE.npz]
python -m benchmarks.random_kernels compare FILE.json.xz [--only fusing]
python -m benchmarks.random_kernels show fusing_7
"""

import argparse
import json
import lzma
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.random_kernels import gpu
from benchmarks.random_kernels.corpus import batches, digests, module_text, names_from, replay, written
from benchmarks.random_kernels.writer import TARGET, Writer
from zeroulp.simulator.ptx.cubins import Cubin
from zeroulp.simulator.ptx.toolchain import assemble


def assembled(ptxas: Path | None, names: Sequence[str]) -> tuple[list[Writer], Cubin]:
    writers = [written(name) for name in names]
    return writers, assemble(module_text(writers), TARGET, ptxas=ptxas)


def record(path: Path, first_seed: int, outputs_path: Path | None, ptxas: Path | None) -> None:
    kernels, outputs = {}, {}
    with ProcessPoolExecutor() as pool:
        for writers, cubin in pool.map(partial(assembled, ptxas), batches(names_from(first_seed))):
            module = gpu.load(cubin.image)
            for w in writers:
                outputs[w.name] = gpu.run(module, w)
                kernels[w.name] = " ".join(digests(w, outputs[w.name]))
    recording = {"gpu": gpu.gpu_name(), "assembler": cubin.assembler, "kernels": kernels}
    path.write_bytes(lzma.compress(json.dumps(recording, indent=0).encode()))
    if outputs_path:
        np.savez_compressed(outputs_path, **{name: np.frombuffer(x, np.uint8) for name, x in outputs.items()})


def compare(path: Path, only: str, ptxas: Path | None) -> bool:
    """Gives whether every kernel agrees or reports a doubt."""
    recording, counts = json.loads(lzma.decompress(path.read_bytes())), dict[str, Counter]()
    names = [name for name in recording["kernels"] if name.startswith(only)]
    for name, differing, doubts, _ in replay(names, recording, ptxas):
        verdict = f"{'differ' if differing else 'agree'}{' with a doubt' if doubts else ''}"
        counts.setdefault(name.partition("_")[0], Counter())[verdict] += 1
        if verdict == "differ":
            print(f"{name} differs with no doubt, in {'; '.join(dict.fromkeys(differing))}", flush=True)
    print(f"{recording['gpu']}, {recording['assembler']}")
    for family, count in counts.items():
        print(f"{family}: {', '.join(f'{number} {verdict}' for verdict, number in sorted(count.items()))}")
    return bool(counts) and not any(count["differ"] for count in counts.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "compare", "show"])
    parser.add_argument("target", help="a recording, or the name of the kernel to show")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--outputs", type=Path, help="also keep the GPU's outputs whole, in this file")
    parser.add_argument("--only", default="", help="compare the kernels whose names start so")
    parser.add_argument("--ptxas", type=lambda x: Path(x).resolve(), help="another assembler, as Triton's")
    options = parser.parse_args()
    if options.action == "record":
        record(Path(options.target), options.first_seed, options.outputs, options.ptxas)
    elif options.action == "show":
        print(module_text([written(options.target)]))
    else:
        sys.exit(not compare(Path(options.target), options.only, options.ptxas))


if __name__ == "__main__":
    main()
