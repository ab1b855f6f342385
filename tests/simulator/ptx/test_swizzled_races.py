"""Races on a swizzled matrix, whose accesses are noted many cells at a time."""

import numpy as np
import pytest

from zeroulp.simulator.errors import KernelError
from zeroulp.simulator.ptx.arguments import Buffer
from zeroulp.simulator.ptx.checks.inquiry import Checks
from zeroulp.simulator.ptx.kernels import Module

DESCRIPTOR = 1 << 62 | 64 << 32 | 0x40
"""Of the start of shared memory, in rows of 128 swizzled bytes."""
WAIT, BARRIER = "wgmma.wait_group.sync.aligned 0;", "bar.sync 0;"
SUMS = ", ".join(f"%r{i}" for i in range(32))


def fill(code, guard=""):
    """All 8 KiB, 16 bytes at a time."""
    stores = (f"{guard} st.shared.v4.b32 [%r41+{2048 * i}], {{%r40, %r40, %r40, %r40}};" for i in range(4))
    return f"mov.u32 %r40, {code}; mov.u32 %r41, s; mad.lo.u32 %r41, %t, 16, %r41; {' '.join(stores)}"


def run(ptx_text, transposes, before, after):
    product = f"""mov.u32 %r42, 0x3C003C00; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {{{SUMS}}},
    {{%r42, %r42, %r42, %r42}}, {DESCRIPTOR}, 0, 1, 1, {transposes}; wgmma.commit_group.sync.aligned;"""
    show = "setp.eq.u32 %p0, %t, 0; cvt.rni.s32.f32 %r0, %r0; @%p0 st.u32 [%a0], %r0;"
    body, out = f"{before} {product} {after} {WAIT} {show}", np.zeros(1, np.int32)
    kernel = Module(ptx_text(body, shared=8192), None).kernel("k")
    Checks().launch(
        "k", lambda x: kernel.launch((1,), (128,), [Buffer.of_array("out", out)], instrument=x), []
    )
    return out[0]


@pytest.mark.parametrize("transposes", [0, 1])
def test_ordered_stores_are_no_race(ptx_text, transposes):
    assert run(ptx_text, transposes, fill(0x3C003C00) + BARRIER, WAIT + BARRIER + fill(0)) == 16


@pytest.mark.parametrize("transposes", [0, 1])
@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        (fill(0x3C003C00), "", "race"),
        (fill(0x3C003C00) + BARRIER, BARRIER + fill(0), "race"),
        ("setp.ge.u32 %p1, %t, 8;" + fill(0x3C003C00, "@%p1") + BARRIER, "", "uninitialised"),
    ],
    ids=["no barrier before", "no wait after", "a row unwritten"],
)
def test_others_are_found(ptx_text, transposes, before, after, kind):
    with pytest.raises(KernelError) as raised:
        run(ptx_text, transposes, before, after)
    assert raised.value.kind == kind
