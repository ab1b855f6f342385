"""To see the bug found and explained: pytest examples/triton_gemm --runxfail"""

import pytest

import zeroulp

BLOCK_FP8 = {"formats": "e4m3", "scaling": "block", "multiple_of": {"k": 16}}


@pytest.mark.zeroulp_cases("gemm", **BLOCK_FP8)
def test_mended(zeroulp_check, zeroulp_case):
    zeroulp_check("block_gemm:mended", "gemm", arrays="torch", **zeroulp_case)


@pytest.mark.xfail(raises=zeroulp.MismatchError, strict=True, reason="it rounds to f16 on the way to bf16")
@pytest.mark.zeroulp_cases("gemm", **BLOCK_FP8, where=lambda case: case["a"].shape == (129, 336))
def test_first_draft(zeroulp_check, zeroulp_case):
    zeroulp_check("block_gemm:first_draft", "gemm", arrays="torch", **zeroulp_case)
