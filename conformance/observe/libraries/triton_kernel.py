"""A plain Triton matrix product. Only a live run imports this module."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["m"])  # type: ignore[untyped-decorator]
def product(  # type: ignore[no-untyped-def]
    a, b, out, m, n, k, tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr, chain: tl.constexpr
):
    rows = tl.program_id(0) * tile_m + tl.arange(0, tile_m)[:, None]
    cols = tl.program_id(1) * tile_n + tl.arange(0, tile_n)[None, :]
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for start in range(0, k, tile_k):
        ks = start + tl.arange(0, tile_k)
        x = tl.load(a + rows * k + ks[None, :], (rows < m) & (ks[None, :] < k), 0.0)
        y = tl.load(b + cols * k + ks[:, None], (cols < n) & (ks[:, None] < k), 0.0)
        total = tl.dot(x, y, total, max_num_imprecise_acc=chain)
    tl.store(out + rows * n + cols, total.to(out.dtype.element_ty), (rows < m) & (cols < n))
