import pytest


@pytest.mark.zeroulp_cases("sglang.gemm_int8")
def test_gemm(zeroulp_check, zeroulp_case):
    zeroulp_check("int8_gemm:gemm", "sglang.gemm_int8", arrays="cupy", sources="int8_gemm.cu", **zeroulp_case)
