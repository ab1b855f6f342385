"""The launcher of `cuda/quantize_fp8.cu`."""

from functools import cache
from typing import Any

from zeroulp.device.arrays import (
    aligned,
    c_struct,
    empty_like,
    output_view,
    require_no_overlap,
    require_one_device,
    view_of,
)
from zeroulp.device.compiler import PORTABLE, Kernel
from zeroulp.device.errors import LaunchError
from zeroulp.device.launch_cache import with_launch_cache
from zeroulp.device.runtime import launch, on_stream

_WARPS = 8


@cache
def kernel_for(input_format: str, block_rows: int) -> Kernel:
    defines = ("CFG_IN", input_format.upper()), ("CFG_BLOCK_ROWS", block_rows)
    return Kernel("quantize_fp8.cu", "quantize_fp8", defines, PORTABLE)


@with_launch_cache("out", "out_scale")
def quantize_fp8(
    x: Any, *, block: tuple[int, int] = (1, 128), out: Any = None, out_scale: Any = None, stream: Any = None
) -> tuple[Any, Any]:
    """e4m3 codes and float32 scales of an f16 or bf16 matrix: the model `lmdeploy.quantize_fp8`.

    New scales of rows are column-major, so that `gemm_fp8` reads them in place.
    """
    if not isinstance(block, list | tuple) or tuple(block) not in ((1, 128), (128, 128)):
        raise LaunchError(f"block is {block!r}, but must be (1, 128) or (128, 128)")
    return launch_quantizer(x, block[0], out, out_scale, stream)


def launch_quantizer(
    x: Any, rows: int, out: Any, out_scale: Any, stream: Any, kernel: Kernel | None = None
) -> tuple[Any, Any]:
    source = view_of("x", x, ("float16", "bfloat16"), (None, None))
    m, n = source.shape
    if m >= 2**30 or n > 65535 * 128:
        raise LaunchError(f"x has shape {[m, n]}; the limits are 2^30 rows and {65535 * 128} columns")
    down, across = -(-m // rows), -(-n // 128)
    with on_stream(stream, source):
        codes = output_view(source, out, (m, n), None, "e4m3", ("e4m3",))
        if out_scale is None and rows == 1:
            out_scale = empty_like(source, (across, m + -m % 4), "float32").T[:m]
        elif out_scale is None:
            out_scale = empty_like(source, (down, across), "float32")
        scales = view_of("out_scale", out_scale, ("float32",), (down, across))
        require_no_overlap("out_scale", scales)
        require_one_device(source, codes, scales)
        if m and n:
            source = source if source.strides[1] == 1 else aligned(source)
            addresses = source.address, codes.address, scales.address
            problem = c_struct(
                "3Q4q2i", *addresses, source.strides[0], codes.strides[0], *scales.strides, m, n
            )
            grid = -(-m // _WARPS) if rows == 1 else down, across
            launch(kernel or kernel_for(source.format, rows), grid, 32 * _WARPS, (problem,))
    return codes.owner, out_scale
