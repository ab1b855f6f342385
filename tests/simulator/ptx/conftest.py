import numpy as np
import pytest

from zeroulp.simulator.ptx.arguments import Buffer
from zeroulp.simulator.ptx.kernels import Module

TEMPLATE = """.version 8.7
.target {target}
.address_size 64
.file 1 "kernel.cu"
{outside}
.visible .entry k({parameters})
{{
.reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<160>, %t, %b; .reg .b64 %d<8>, %a<4>;
.shared .align 1024 .b8 s[{shared}];
{loads} mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x;
.loc 1 7 0
{body}
}}
"""


@pytest.fixture(scope="session")
def ptx_text():
    """A kernel `k` round some lines, with its thread in %t, its block in %b, and its arguments in %a0 on."""

    def text(body, pointers=1, outside="", target="sm_90a", shared=1024):
        parameters = ", ".join(f".param .u64 p{i}" for i in range(pointers))
        loads = " ".join(f"ld.param.u64 %a{i}, [p{i}];" for i in range(pointers))
        return TEMPLATE.format(**locals())

    return text


@pytest.fixture(scope="session")
def run_lines(ptx_text):
    """Runs such a kernel, as it is written, on some arrays. It gives the first."""

    def run(body, *arrays, grid=1, block=32, outside="", target="sm_90a", shared=1024, **options):
        arrays = arrays or [np.zeros(64, np.int32)]
        kernel = Module(ptx_text(body, len(arrays), outside, target, shared), None).kernel("k")
        buffers = [Buffer.of_array(f"x{i}", x) for i, x in enumerate(arrays)]
        kernel.launch((grid,), (block,), buffers, **options)
        return arrays[0]

    return run
