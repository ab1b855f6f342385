"""Holds `quantize` to torchao, and int4 and FP6 weights to compressed-tensors, bit for bit, on a CPU.

Each recipe gets every bf16 value as a block's largest, float32 values next to each threshold of its scale,
ordinary values, and special ones. It exits with 1 if any bit differs. `--record` saves digests of
torchao's outputs on our hard cases, for the tests.
"""

import argparse
import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from compressed_tensors.compressors.mxfp6.helpers import pack_fp6_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.constants import DTYPE_FP6_E2M3, DTYPE_FP6_E3M2
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8

from zeroulp.conformance.dumps.capture import interpret
from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.conformance.observe.host import from_numpy, to_numpy
from zeroulp.conformance.suites.hard_cases import hard_cases
from zeroulp.simulator import InputError, pack_fp6, pack_nibbles, quantize
from zeroulp.simulator.formats import BF16, E2M3, E8M0, F32, Array, bits
from zeroulp.simulator.layouts.scales import to_128x4
from zeroulp.simulator.models.registry import MODELS

_TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e2m1": torch.float4_e2m1fn_x2}
_TYPES |= {"e2m3": DTYPE_FP6_E2M3, "e3m2": DTYPE_FP6_E3M2}
_WIDTH = 128
_RECORDING = Path(__file__).parents[1] / "tests" / "data" / "torchao_digests.json"
Peer = Callable[[Any], tuple[Any, Any]]
"""Gives the scales and the codes."""


def _under(tops: Array, draws: Draws) -> Array:
    """Rows in which each 16 values have this largest magnitude."""
    fractions = draws.floats((len(tops), _WIDTH), -7, -1)
    fractions[:, ::16] = 1
    with np.errstate(all="ignore"):
        return np.asarray(fractions * tops.astype(np.float32)[:, None]).astype(tops.dtype)


def _inputs() -> Iterator[Array]:
    draws = Draws("quantisers")
    yield _under(np.arange(1 << 16, dtype=np.uint16).view(BF16.dtype), draws)
    thresholds = np.ldexp(np.float32([[1], [1.5], [1.75], [1.875], [1.9375]]), np.arange(-140, 128))
    yield _under(
        (thresholds.reshape(-1, 1).view(np.int32) + np.arange(-40, 41, dtype=np.int32)).ravel().view("f4"),
        draws,
    )
    for fmt in (BF16, F32):
        yield (ordinary := draws.fine_bell((1024, _WIDTH)).astype(fmt.dtype))
        yield draws.sprinkle(ordinary, [*special_values(fmt), np.nan], 24)
        yield draws.floats((1024, _WIDTH), -140, 127, fmt)
        yield np.zeros((4, _WIDTH), fmt.dtype)


def _inference(x: Any, dtype: Any, block: tuple[int, int]) -> tuple[Any, Any]:
    scale = _choose_scale_float8(x, [side or size for side, size in zip(block, x.shape, strict=True)], dtype)
    return scale, _quantize_affine_float8(x, scale, dtype)


def _training(x: Any, dtype: Any, axes: tuple[int, ...], powers: bool) -> tuple[Any, Any]:
    factor = amax_to_scale(x.abs().amax(axes, keepdim=True), dtype, powers)
    return factor, to_fp8_saturated(x.float() * factor, dtype)


def _calls() -> Iterator[tuple[dict[str, Any], Peer]]:
    for mode, (name, dtype) in product(ScaleCalculationMode, _TYPES.items()):
        peer = partial(to_mx, elem_dtype=dtype, block_size=32, scaling_mode=mode)
        yield {"recipe": f"torchao.mx_{mode.name.lower()}", "out_dtype": name}, peer
    yield {"recipe": "torchao.nvfp4"}, nvfp4_quantize
    for scale in np.float32([1.7e-3, 0.31, 4e7]):
        peer = partial(nvfp4_quantize, per_tensor_scale=torch.tensor(scale))
        yield {"recipe": "torchao.nvfp4", "tensor_scale": scale}, peer
    for name in ("e4m3", "e5m2"):
        for kind, block in (("tensor", (0, 0)), ("token", (1, 0)), ("group", (1, 128))):
            peer = partial(_inference, dtype=_TYPES[name], block=block)
            yield {"recipe": f"torchao.{kind}", "out_dtype": name}, peer
        for (kind, axes), powers in product((("tensor", (0, 1)), ("token", (1,))), ("no", "log2")):
            peer = partial(_training, dtype=_TYPES[name], axes=axes, powers=powers != "no")
            yield {"recipe": f"torchao.training_{kind}", "out_dtype": name, "power_of_two": powers}, peer


def _differing(ours: Array, theirs: Any) -> int:
    ours = pack_nibbles(ours, "low_first") if ours.dtype.name == "float4_e2m1fn" else ours
    theirs = theirs.contiguous().view(torch.uint8).numpy().view(bits(ours).dtype)
    return int(np.count_nonzero(bits(ours).ravel() != theirs.ravel()))


def _int4_differing(n: int, k: int, dtype: Any, is_symmetric: bool) -> int:
    codes, zeros = (torch.randint(-8, 8, (n, size), dtype=torch.int8) for size in (k, k // 32))
    scales, rule = torch.randn(n, k // 32).to(dtype), QuantizationArgs(num_bits=4, group_size=32)
    stored = {"a": torch.zeros(1, k, dtype=dtype), "b": pack_to_int32(codes, 4), "scale_b": scales}
    stored |= {} if is_symmetric else {"zero_b": pack_to_int32(zeros, 4, packed_dim=0)}
    tensors = {name: to_numpy(name, x) for name, x in stored.items()}
    ours = interpret(MODELS["gemm"], tensors, {"b_packing": "compressed_tensors"}).problem.plan.tensors["b"]
    return _differing(ours, dequantize(codes, scales, None if is_symmetric else zeros, rule, dtype))


def _fp6_differing() -> int:
    """Every pair of codes in every two neighbouring places, packed by us and read as `mx_gemm`'s b."""
    pairs = np.indices((64, 64), np.uint8).reshape(2, -1).T.reshape(-1, _WIDTH)
    codes = np.concatenate([pairs, np.roll(pairs, 1, axis=1)]).view(E2M3.dtype)
    packed = pack_fp6_to_uint8(torch.from_numpy(codes.astype(np.float32)))
    scales = np.ones((len(codes), _WIDTH // 32), E8M0.dtype)
    tensors = {"a": codes[:1], "b": packed.numpy(), "scale_a": scales[:1], "scale_b": scales}
    read = interpret(MODELS["mx_gemm"], tensors, {"b_dtype": "e2m3", "b_layout": "nk"}).problem.inputs["b"]
    return _differing(pack_fp6(codes), packed) + int(np.count_nonzero(bits(read) != bits(codes)))


def _record() -> None:
    """The first 64 bits of a SHA-256 over the codes and then the scales, of each case that is not refused."""
    cases, entries = hard_cases("quantize", formats=("bf16", "f32"), multiple_of={"k": _WIDTH}), []
    for params, peer in _calls():
        digests = {}
        for name, case in cases.items():
            with suppress(InputError):
                quantize(case["x"], **params)
                outputs = reversed(peer(from_numpy(case["x"], "torch", torch_on_cpu=True)))
                stored = b"".join(x.contiguous().view(torch.uint8).numpy().tobytes() for x in outputs)
                digests[name] = hashlib.sha256(stored).hexdigest()[:16]
        entries.append(json.dumps({"params": params, "digests": digests}, default=float))
    _RECORDING.write_text("[\n" + ",\n".join(entries) + "\n]\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true")
    if parser.parse_args().record:
        _record()
        return 0
    torch.manual_seed(0)
    inputs, total = list(_inputs()), 0
    for params, peer in _calls():
        wrong, refused = [], 0
        for x in inputs:
            try:
                ours = quantize(x, **params)
            except InputError:
                refused += 1
                ours = quantize(x := np.where(np.isnan(x), np.ones_like(x), x), **params)
            scales, codes = peer(from_numpy(x, "torch", torch_on_cpu=True))
            wrong.append((_differing(ours.out, codes), _differing(ours.out_scale, scales)))
        total += (count := int(np.sum(wrong)))
        note = f"; {refused} inputs are refused for their NaNs, and compared without them" if refused else ""
        print(*params.values(), f"{count} differ{note}")
    for shape in ((128, 4), (1, 1), (200, 7), (384, 33)):
        scales = Draws(shape).integers(shape, 1, 255).astype(np.uint8)
        total += _differing(to_128x4(scales), to_blocked(torch.from_numpy(scales)))
    for (n, k), *form in product(((64, 256), (13, 96)), (torch.float16, torch.bfloat16), (False, True)):
        total += _int4_differing(n, k, *form)
    total += _fp6_differing()
    print(f"{total} differ in all; each recipe had {sum(x.size for x in inputs):,} values")
    return int(total > 0)


if __name__ == "__main__":
    sys.exit(main())
