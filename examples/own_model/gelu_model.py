"""A model for a kernel that zeroulp does not know: an f16 GEMM with a bias and a fast GELU."""

from zeroulp.simulator import InputError, Model, chain

ALL = slice(None)
SLOPE = -2.4554670  # -1.702 · log2(e)


def gemm_gelu(a, b, bias, *, arch: str = "hopper", rows=ALL, cols=ALL, oracle):
    """x · sigmoid(1.702 x), for x = a·bᵀ + bias."""
    if bias.shape != (len(b),):
        raise InputError(f"bias is {list(bias.shape)}, but must be [{len(b)}]")
    # Each line is one instruction of gelu_kernel.cu, in the kernel's order.
    sums = chain(a[rows], b[cols], arch=arch, oracle=oracle)
    x = oracle.add(sums, bias[cols], ftz=True)
    power = oracle.sfu("ex2.approx.ftz", oracle.mul(x, SLOPE, ftz=True))
    sigmoid = oracle.sfu("rcp.approx.ftz", oracle.add(power, 1.0, ftz=True))
    return oracle.mul(x, sigmoid, ftz=True)


GEMM_GELU = Model("example.gemm_gelu", gemm_gelu)
