"""Doubts that depend on a launch's values, as a user meets them."""

import numpy as np
import pytest

import zeroulp

pytestmark = [
    pytest.mark.usefixtures("simulation"),
    pytest.mark.filterwarnings("error::zeroulp.UncertainBitsWarning"),
]


@pytest.mark.parametrize(
    ("opcode", "padding", "exact"), [("ex2", -np.inf, 0), ("rcp", 2, 0.5), ("rsqrt", 0, np.inf)]
)
def test_a_removed_look_up_is_in_doubt_only_where_the_table_is_inexact(ptx_text, opcode, padding, exact):
    def result_for(x):
        """Only the assembler sees that the load never happens."""
        lines = f"""mov.b32 %r0, {np.float32(x).view(np.uint32)};
            mov.b32 %r1, 0;
            setp.gt.u32 %p0, %r1, 1;
            @%p0 ld.global.b32 %r0, [%a0];
            {opcode}.approx.ftz.f32 %r2, %r0;
            st.global.b32 [%a0], %r2;"""
        zeroulp.cuda_kernel(ptx_text(lines), "k")(1, 1, (out := np.ones(1, np.float32),))
        return out[0]

    assert result_for(padding) == exact
    with pytest.raises(zeroulp.UncertainBitsWarning, match=rf"kernel.cu:7 \({opcode}.*removed the look-up"):
        result_for(0.3)
