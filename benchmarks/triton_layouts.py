"""Random layouts as Triton prints them, through `zeroulp.layout`, against Triton's own linear layouts.

    python -m benchmarks.triton_layouts [COUNT]    # needs Triton 3.6, and no GPU
    python -m benchmarks.triton_layouts --save     # also rewrites tests/data/triton_layouts.json

Each is read twice: from its type in the IR, and from Gluon's `repr` with the shape as a setting.
"""

import json
import random
import sys
from collections import Counter
from math import prod
from pathlib import Path

import numpy as np
from triton._C.libtriton import gluon_ir, ir
from triton.experimental.gluon import language as gl

import zeroulp

SAVED = Path(__file__).parents[1] / "tests" / "data" / "triton_layouts.json"
MOST_BITS = 14
"""Of an entry's number, which keeps the run short."""


class Triton:
    def __init__(self):
        self.context = ir.context()
        ir.load_dialects(self.context)
        self.builder = builder = gluon_ir.GluonOpBuilder(self.context)
        self.module = builder.create_module()
        function = builder.get_or_insert_function(
            self.module, "f", builder.get_function_ty([], []), "public", False
        )
        self.module.push_back(function)
        builder.set_insertion_point_to_start(function.add_entry_block())

    def distributed(self, layout, shape):
        """The type as text, and the bases of each coordinate as row-major numbers of elements."""
        attribute = layout._to_ir(self.builder)
        linear = self.builder.to_linear_layout(attribute, shape)
        vectors = linear.reg_bases, linear.lane_bases, linear.warp_bases, linear.block_bases
        numbers = ([int(np.ravel_multi_index(x, shape)) for x in some] for some in vectors)
        text = str(self.builder.get_distributed_ty(self.builder.get_half_ty(), shape, attribute))
        return text, dict(zip(("register", "lane", "warp", "block"), numbers, strict=True))

    def shared(self, layout, shape):
        """`to_linear_layout` aborts on these in 3.6, but a reshape to one dimension gives the same bases."""
        builder, bits = self.builder, getattr(layout, "element_bitwidth", 16)
        element = getattr(builder, f"get_int{bits}_ty")()
        kind = builder.get_shared_mem_desc_ty(element, shape, layout._to_ir(builder), shape)
        flat = builder.create_memdesc_reshape(builder.create_local_alloc(kind), [prod(shape)])
        return str(kind), {"offset": [x for (x,) in builder.get_gluon_layout_from_memdesc(flat).offset_bases]}


def split(bits, rank):
    """Powers of two whose product is 2^bits."""
    dims = random.choices(range(rank), k=bits)
    return [1 << dims.count(dim) for dim in range(rank)]


def any_shape(rank):
    return split(random.randint(rank, 12), rank)


def any_order(rank):
    return random.sample(range(rank), rank)


def cluster(rank):
    vectors, reach = [], [1] * (rank + 1)
    for dim in random.choices(range(rank + 1), k=random.choice([0, 0, 1, 2])):  # the last shares
        vectors.append([reach[d] * (d == dim) for d in range(rank)])
        reach[dim] *= 2
    return vectors


def blocked(rank):
    sizes = split(random.randint(0, 4), rank), split(5, rank), split(random.randint(0, 3), rank)
    return gl.BlockedLayout(*sizes, any_order(rank), cluster(rank))


def mma2(rank):
    return gl.NVMMADistributedLayout(
        [2, 0], split(random.randint(0, 3), rank), [1, 16, 8][-rank:], cluster(rank)
    )


def mma3(rank):
    down, across = split(random.randint(0, 2), rank)
    shape = [16, 8 << random.randint(0, 5), random.choice([8, 16, 32])]
    return gl.NVMMADistributedLayout([3, 0], [4 * down, across], shape, cluster(rank))


def dot_of_mma2(rank):
    return gl.DotOperandLayout(random.randint(0, 1), mma2(rank), 1 << random.randint(0, 3))


def dot_of_mma3(rank):
    return gl.DotOperandLayout(0, mma3(rank), 1 << random.randint(0, 2))


def dot_of_blocked(rank):
    return gl.DotOperandLayout(random.randint(0, 1), blocked(rank), 0)


def linear_over(shape):
    vectors = [
        [(1 << bit) * (d == dim) for d in range(len(shape))]
        for dim, size in enumerate(shape)
        for bit in range(size.bit_length() - 1)
    ]
    vectors += [[0] * len(shape)] * max(7 - len(vectors), random.randint(0, 1))
    random.shuffle(vectors)
    return gl.DistributedLinearLayout(vectors[7:], vectors[:5], vectors[5:7], [], shape)


def linear(rank):
    return linear_over(any_shape(rank))


DISTRIBUTED = {
    blocked: (1, 2, 2, 3, 4),
    mma2: (2, 2, 3),
    mma3: (2,),
    dot_of_mma2: (2, 2, 3),
    dot_of_mma3: (2,),
    dot_of_blocked: (2, 2, 3),
    linear: (1, 2, 3),
}
"""With the ranks to try."""


def swizzled():
    rank = random.choice([1, 2, 2, 2, 3])
    return gl.SwizzledSharedLayout(
        *(1 << random.randint(0, 4) for _ in range(3)), any_order(rank)
    ), any_shape(rank)


def nvmma():
    rank, width, bits = (
        random.choice([2, 2, 3]),
        random.choice([0, 32, 64, 128]),
        random.choice([8, 16, 32, 64]),
    )
    transposed = rank == 2 and random.random() < 0.5
    shape = [*split(random.randint(3, 9), rank - 1), 8 * (width or 16) // bits << random.randint(0, 6)]
    return gl.NVMMASharedLayout(width, bits, rank, transposed), shape[::-1] if transposed else shape


def mixed_bases(shape):
    numbers = [1 << bit for bit in range(prod(shape).bit_length() - 1)]
    random.shuffle(numbers)
    return numbers


def shared_linear():
    numbers = mixed_bases(shape := split(random.randint(2, 12), random.randint(1, 3)))
    for _ in range(4):
        target, source = random.sample(range(len(numbers)), 2)
        numbers[target] ^= numbers[source]
    return gl.SharedLinearLayout([[int(x) for x in np.unravel_index(n, shape)] for n in numbers]), shape


def padded():
    shape, pairs = any_shape(2), [[16 << random.randint(0, 3), 1 << random.randint(0, 3)]]
    if random.random() < 0.5:
        return gl.PaddedSharedLayout.with_identity_for(pairs, shape, any_order(2)), shape
    vectors = [[int(x) for x in np.unravel_index(n, shape)] for n in mixed_bases(shape)]
    return gl.PaddedSharedLayout(pairs, vectors, [], shape), shape


def samples(triton):
    """One of each kind: its name, the layout, its shape, its type as text, and Triton's bases."""
    for make, ranks in DISTRIBUTED.items():
        layout = make(rank := random.choice(ranks))
        shape = list(layout.shape) if make is linear else any_shape(rank)
        yield make.__name__, layout, shape, *triton.distributed(layout, shape)
        for name in ("slice", "slice of a slice")[: rank - 1]:
            dim = random.randrange(len(shape))
            layout, shape = gl.SliceLayout(dim, layout), shape[:dim] + shape[dim + 1 :]
            yield name, layout, shape, *triton.distributed(layout, shape)
    for make in (swizzled, nvmma, shared_linear, padded):
        layout, shape = make()
        if prod(shape) <= 1 << MOST_BITS:
            yield make.__name__, layout, shape, *triton.shared(layout, shape)


def agrees(picture, bases, is_padded):
    """Whether each entry is the XOR of the bases. Triton's leave padding out, so there only order counts."""
    grid = picture.grids[0]
    values = dict(grid.values)
    if is_padded:
        values["offset"] = np.unique(values["offset"], return_inverse=True)[1]
    want = np.zeros_like(values["row"])
    for name, numbers in bases.items():
        for bit, number in enumerate(numbers):
            want ^= (values[name] >> bit & 1) * number
    is_whole = len(want) == 1 << sum(map(len, bases.values()))
    return is_whole and (want == values["row"] * grid.axes[1][1] + values["column"]).all()


def older_forms_agree():
    """A cluster as Triton printed it before 3.6, against the vectors that 3.6 makes of those lists."""
    rank = random.randint(1, 3)
    shares, order, fields = split(2, rank), any_order(rank), f"{[1] * rank}"
    blocks = [share << random.randint(0, 1) for share in shares]
    start = (
        f"#ttg.blocked<{{sizePerThread = {fields}, threadsPerWarp = {split(5, rank)}, warpsPerCTA = {fields}"
    )
    older = f"CTAsPerCGA = {blocks}, CTASplitNum = {shares}, CTAOrder = {order}"
    newer = f"CGALayout = {gluon_ir.make_cga_layout(blocks, shares, order)}"
    first, second = (zeroulp.layout(f"{start}, order = {order}, {x}}}>").grids[0] for x in (older, newer))
    return first.columns == second.columns


def main(count, save):
    random.seed(0)
    triton, tried, wrong, saved = Triton(), Counter(), Counter(), {}
    for _ in range(count):
        tried["older cluster"] += 1
        wrong["older cluster"] += not older_forms_agree()
        for name, layout, shape, text, bases in samples(triton):
            if sum(map(len, bases.values())) > MOST_BITS:
                continue
            tried[name] += 1
            pictures = zeroulp.layout(text), zeroulp.layout(repr(layout), shape=shape)
            if not all(agrees(picture, bases, name == "padded") for picture in pictures):
                wrong[name] += 1
                print("differs:", text, bases)
            if tried[name] <= 4 and name != "padded":
                saved[text] = {"gluon": repr(layout), "shape": shape, "bases": bases}
    for name, number in tried.items():
        print(f"{name:18} {number - wrong[name]} of {number} agree")
    print(f"{tried.total() - wrong.total()} of {tried.total()} in all")
    if save:
        lines = (f"{json.dumps(text)}: {json.dumps(rest)}" for text, rest in saved.items())
        SAVED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return wrong.total()


if __name__ == "__main__":
    counts = [int(word) for word in sys.argv[1:] if word != "--save"]
    sys.exit(bool(main(counts[0] if counts else 300, "--save" in sys.argv)))
