"""Damage right outputs at random, and count the causes that diagnosis proves. There must be none.

python -m benchmarks.false_proofs [--trials 1000] [--seed 0]
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable

import numpy as np

from zeroulp.conformance.compare import compare
from zeroulp.conformance.diagnosis.engine import diagnose
from zeroulp.conformance.families.registry import family_of
from zeroulp.conformance.results import Result
from zeroulp.simulator.formats import bits, get_format, round_to, widen
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import get_oracle

VALUES: dict[str, Callable] = {
    "ones": lambda draw, shape: np.ones(shape),
    "zeros": lambda draw, shape: np.zeros(shape),
    "constant": lambda draw, shape: np.full(shape, draw.uniform(0.1, 3)),
    "small integers": lambda draw, shape: draw.integers(-2, 3, shape),
    "powers of two": lambda draw, shape: 2.0 ** draw.integers(-2, 3, shape),
    "constant rows": lambda draw, shape: np.broadcast_to(draw.integers(1, 5, (*shape[:-1], 1)), shape),
    "sparse": lambda draw, shape: draw.normal(size=shape) * (draw.random(shape) < 0.05),
    "normal": lambda draw, shape: draw.normal(size=shape),
}


class Trial:
    """Draws a problem of one family. Each method gives a model's name, its inputs and its parameters."""

    def __init__(self, seed, index):
        self.draw = np.random.default_rng([seed, index])
        self.style = self.pick(*VALUES)

    def pick(self, *choices):
        return choices[self.draw.integers(len(choices))]

    def tensor(self, dtype, *shape):
        style = self.style if self.draw.random() < 0.8 else self.pick(*VALUES)
        return round_to(VALUES[style](self.draw, shape).astype(np.float64), dtype, saturate=True)

    def scales(self, *shape):
        style = self.pick("ones", "constant", "powers of two", "normal")
        return np.abs(VALUES[style](self.draw, shape)).astype(np.float32)

    def operands(self, dtype):
        m, n = self.pick((1, 1), (1, 1), (1, 2), (2, 2), (1, 24), (24, 1), (3, 5), (8, 8), (17, 40))
        k = self.pick(1, 2, 7, 16, 32, 128, 135, 256)
        return {"a": self.tensor(dtype, m, k), "b": self.tensor(dtype, n, k)}, m, n, k

    def plain(self):
        x, *_ = self.operands(self.pick("f16", "bf16", "e4m3"))
        return self.pick("gemm", "triton.dot"), x, {"out_dtype": self.pick("f32", "f16", "bf16")}

    def scaled(self):
        x, m, n, k = self.operands("e4m3")
        scaling, blocks = self.pick("tensor", "row", "block"), -(-k // 128)
        shapes = {"tensor": ((1,), (1,)), "row": ((m, 1), (n, 1)), "block": ((m, blocks), (1, blocks))}
        x["scale_a"], x["scale_b"] = (self.scales(*shape) for shape in shapes[scaling])
        params = {"scaling": scaling, "out_dtype": self.pick("f32", "bf16", "e4m3", "e5m2")}
        return self.pick("gemm", "torch.scaled_mm"), x, params

    def split_k(self):
        x, m, n, _ = self.operands("f16")
        params = {"splits": self.pick(1, 2), "beta": self.pick(0.0, 1.0), "out_dtype": "f16"}
        return "lmdeploy.gemm", x | {"c": self.tensor("f16", m, n)}, params

    def block_scaled(self):
        x, m, n, k = self.operands(self.pick("e4m3", "e2m1"))
        is_nvfp4 = x["a"].dtype == get_format("e2m1").dtype and self.pick(False, True)
        dtype, block = ("e4m3", 16) if is_nvfp4 else ("e8m0", 32)
        for name, rows in (("scale_a", m), ("scale_b", n)):
            x[name] = self.scales(rows, -(-k // block)).astype(get_format(dtype).dtype)
        return "mx_gemm", x, {"out_dtype": self.pick("f32", "bf16")}

    def int32(self):
        x, *_ = self.operands("f32")
        return "torch.int_mm", {name: np.rint(x[name] * self.pick(1, 20)).astype(np.int8) for name in x}, {}

    def int8(self):
        _, x, _ = self.int32()
        m, n = len(x["a"]), len(x["b"])
        x |= {"scale_a": self.scales(m, 1), "scale_b": self.scales(n, 1)}
        return "sglang.gemm_int8", x, {"out_dtype": self.pick("f32", "bf16")}

    def decode(self):
        lengths, heads = self.pick((1,), (2,), (0, 3), (70, 1)), self.pick(1, 2)
        x = {name: self.tensor("f16", sum(lengths), 1, 64) for name in "kv"}
        x |= {"q": self.tensor("f16", len(lengths), heads, 64), "lengths": np.array(lengths, np.int32)}
        return "lmdeploy.decode_attention", x, {}

    def flash(self):
        queries, keys = self.pick((1, 1), (1, 5), (4, 4), (3, 70))
        x = {name: self.tensor("bf16", 1, 1, keys if name in "kv" else queries, 32) for name in "qkv"}
        return "torch.flash_attention", x, {"causal": self.pick(False, True)}

    def quantiser(self):
        x = self.tensor("f16", self.pick(1, 2, 9), 128)
        by_token = "lmdeploy.quantize_kv", {"x": x[:, None]}, {"kv_format": "u8"}
        return self.pick(("lmdeploy.quantize_fp8", {"x": x}, {}), by_token)

    def elementwise(self):
        x = {"x": self.tensor("f32", self.pick(1, 2, 5, 40, 300))}
        out_dtype = self.pick("bf16", "f16", "e4m3", "e5m2", "e2m1")
        return self.pick(("convert", x, {"out_dtype": out_dtype}), ("sfu", x, {"op": "expf"}))

    def damaged(self, right):
        """A copy in which some outputs are changed, each in a way of its own unless they were all equal."""
        draw, is_integer = self.draw, right.dtype.kind == "i"
        width_bits = 8 * right.itemsize if is_integer else get_format(right.dtype).width_bits
        got = right.copy().reshape(-1, right.shape[-1])
        rows, cols = np.indices(got.shape)
        row, col = draw.integers(got.shape)
        place = self.pick(
            (rows == row) & (cols == col),
            rows == row,
            cols == col,
            (rows >= row) & (cols >= col),
            draw.random(got.shape) < self.pick(0.02, 0.3),
            rows >= 0,
        )
        place[row, col] = True
        old = got[place]
        count = 1 if len(np.unique(bits(old))) == 1 and draw.random() < 0.7 else len(old)
        codes, top = bits(old).astype(np.int64), 1 << width_bits
        by_codes = (
            codes ^ 1 << draw.integers(width_bits, size=count),
            codes + draw.choice([-2, -1, 1, 2], count),
            codes + draw.choice([-1, 1], count),
            np.broadcast_to(draw.integers(top, size=count), old.shape),
        )
        by_values = (
            widen(old) * draw.choice([0, 0.25, 0.5, 2, 4, -1, 1.5], count),
            widen(old) + draw.choice([-7, -2, -1, 1, 2, 16], count),
            widen(old) + draw.normal(size=count),
        )
        got[place] = self.pick(
            *((x % top).astype(bits(old).dtype).view(old.dtype) for x in by_codes),
            *(x.astype(old.dtype) if is_integer else round_to(x, get_format(old.dtype)) for x in by_values),
        )
        return got.reshape(right.shape)


FAMILIES = (
    "plain",
    "scaled",
    "split_k",
    "int8",
    "decode",
    "flash",
    "quantiser",
    "elementwise",
    "block_scaled",
    "int32",
)


def trial(seed, index):
    """The diagnosis of one damaged output. The families take turns."""
    one, oracle = Trial(seed, index), get_oracle()
    name, inputs, params = getattr(one, FAMILIES[index % len(FAMILIES)])()
    problem = get_model(name).bind(inputs, params)
    want = problem.predict(oracle)
    while True:  # some damage, such as doubling a zero, changes no bit
        with np.errstate(all="ignore"):
            got = want | {"out": one.damaged(want["out"])}
        result = compare(Result(f"trial {index} ({one.style})", name, "error", "capture"), got, want)
        if result.mismatches:
            return diagnose(result, got, want, problem, family_of(problem.model), oracle)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options, counts = parser.parse_args(), Counter()
    for index in range(options.trials):
        result = trial(options.seed, index)
        proofs = [cause.text for cause in result.causes if cause.proved]
        counts.update(proved=bool(proofs), hinted=not proofs and len(result.causes) > 1)
        if proofs:
            print(f"{result.name}, {result.model}, {result.mismatches} differ: {proofs[0]}", flush=True)
    print(f"{options.trials:,} trials: {counts['proved']} with a proof, {counts['hinted']} with hints only")
    return bool(counts["proved"])


if __name__ == "__main__":
    sys.exit(main())
