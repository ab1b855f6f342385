"""Layouts as CuTe prints them, through `zeroulp.layout`, against CuTe's own values.

    python -m benchmarks.cute_layouts           # needs the wheel nvidia-cutlass and nvcc, and no GPU
    python -m benchmarks.cute_layouts --save    # also rewrites tests/data/cute_layouts.json

pycute gives random layouts. The C++ headers give static integers, pointers, and the fragments of each
`mma.sync` and `wgmma`, which are compared with ours under their names too.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pycute

import zeroulp

HEADERS = Path(pycute.__file__).parents[1] / "cutlass_library" / "source" / "include"
SAVED = Path(__file__).parents[1] / "tests" / "data" / "cute_layouts.json"
RANDOM_LAYOUTS, SAVED_VALUES = 2000, 24


def random_mode(depth):
    if depth == 0 or random.random() < 0.5:
        return random.choice([1, 2, 2, 3, 4, 5, 8]), random.choice([0, 1, 1, 2, 3, 8, 17, 64, 256])
    return tuple(zip(*(random_mode(depth - 1) for _ in range(random.randint(1, 3))), strict=True))


def random_layout():
    while pycute.size(layout := pycute.Layout(*random_mode(3))) > 1024:
        pass
    for _ in range(random.choice([0, 1, 1, 2])):
        bits = random.randint(0, 3)
        swizzle = pycute.Swizzle(
            bits, random.randint(0, 4), random.choice([1, 1, -1]) * random.randint(max(bits, 1), 5)
        )
        outer = swizzle if random.random() < 0.8 else pycute.Layout((4, 3, 50), (3, 1, 16))
        layout = pycute.ComposedLayout(outer, random.choice([0, 0, 8, 37]), layout)
    return layout


def from_cpp():
    """Each line's label, its printed layout, and the layout's values."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_suffix(".cpp"), Path(folder) / "print"
        subprocess.run(["nvcc", "-std=c++17", "-w", f"-I{HEADERS}", source, "-o", program], check=True)
        lines = subprocess.check_output([program], text=True).splitlines()
    return [
        (label, text, [*map(int, values.split())]) for label, text, values in (x.split("\t") for x in lines)
    ]


def offsets_of(text):
    """In CuTe's order, with the first mode fastest."""
    grid = zeroulp.layout(text).grids[0]
    return grid.values["offset"].reshape(grid.shape).ravel(order="F").tolist()


def indices_of(name, threads):
    """As CuTe numbers a fragment. Its Volta atoms are one of the four products, on lanes 0–3 and 16–19."""
    grid = zeroulp.layout(name).grids[0]
    (down, rows), (across, _) = grid.axes
    index = grid.values[down] + rows * grid.values[across]
    if "product" in grid.values:
        index = index[grid.values["product"] == 0]
    return index.reshape(threads, -1).ravel(order="F").tolist()


def main(save):
    random.seed(0)
    layouts = [random_layout() for _ in range(RANDOM_LAYOUTS)]
    printed = []
    for label, text, values in from_cpp():
        if label != "layout" and len(set(values)) < len(values):
            print(f"left out, since CuTe's own table misses elements: {label} {text}")
        else:
            printed.append((label, text, values))
    groups = {
        "pycute": [("layout", str(x), [x(i) for i in range(x.size())]) for x in layouts],
        "C++ layouts": [line for line in printed if line[0] == "layout"],
        "C++ fragments": [line for line in printed if line[0] != "layout"],
    }
    wrong, saved = 0, {"offsets": {}, "fragments": {}}
    for group, lines in groups.items():
        differing = 0
        for number, (label, text, values) in enumerate(lines):
            agrees = offsets_of(text) == values
            if label != "layout":
                name, threads = label.split()[0], zeroulp.layout(text).grids[0].shape[0]
                agrees &= indices_of(name, threads) == values
                saved["fragments"][name] = text
            elif number < 20:
                chosen = np.random.default_rng(0).permutation(len(values))[:SAVED_VALUES].tolist()
                saved["offsets"][text] = [[i, values[i]] for i in sorted(chosen)]
            if not agrees:
                differing += 1
                print("differs:", label, text)
        print(f"{group:14} {len(lines) - differing} of {len(lines)} agree")
        wrong += differing
    if save:
        SAVED.write_text(json.dumps(saved).replace(']], "', ']],\n"').replace('", "', '",\n"') + "\n")
    return wrong


if __name__ == "__main__":
    sys.exit(bool(main("--save" in sys.argv)))
