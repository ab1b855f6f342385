import numpy as np
import pytest
from gelu_model import GEMM_GELU


@pytest.mark.zeroulp_cases("gemm", formats="f16", multiple_of={"m": 16, "n": 8, "k": 16})
def test_gemm_gelu(zeroulp_check, zeroulp_case):
    bias = (np.arange(len(zeroulp_case["b"]), dtype=np.float32) % 23 - 11) / 7
    zeroulp_check(
        "gelu_kernel:gemm_gelu", GEMM_GELU, arrays="cupy", sources="gelu_kernel.cu", bias=bias, **zeroulp_case
    )
