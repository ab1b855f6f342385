import contextlib
import random
import re

import numpy as np
import pytest

from zeroulp.simulator.errors import InputError, KernelError
from zeroulp.simulator.ptx import tokens
from zeroulp.simulator.ptx.arguments import Buffer
from zeroulp.simulator.ptx.kernels import Module
from zeroulp.simulator.ptx.parser import parse

OUTSIDE = """.const .align 4 .f32 weights[2][2] = {{1.5, -2}, {0f3F800000, 4e0}};
.global .u64 table[1] = {generic(weights)+4};
.func (.param .b32 y) f(.param .b32 x) { .reg .b32 %r; ld.param.b32 %r, [x]; st.param.b32 [y], %r; ret; }
.section .debug_str { $L__name: .b8 107, 0 }"""
BODY = """/* two
lines */ .loc 1 9 2, function_name $L__name, inlined_at 1 7 0
{ .reg .pred %p0; .param .b32 x; .param .b32 y; setp.lt.and.s32 %p0|%p1, %t, -0x1, !%p2; // a remark
  @!%p0 bra L; st.param.b32 [x], 017; call.uni (y), f, (x); ld.param.b32 %r0, [y+0]; L: }
{ bra.uni L; trap; L: } ld.global.u64 %d0, [table]; ld.f32 %r1, [%d0]; mov.b64 %d1, {%r1, 1U};
T: .branchtargets A, B; and.b32 %r2, %t, 1; brx.idx %r2, T;
A: ret; B: shfl.sync.up.b32 %r3|%p3, %r1, 0, 0, 0xaaaaaaaa;
cp.async.ca.shared.global [s+16], [%a0], 16; cp.async.wait_all; bar.sync 0;
st.global.L1::no_allocate.v2.b32 [%a0+8], {%r3, 0b11};"""


def run(text):
    x = np.zeros(4, np.int32)
    Module(text, None).kernel("k").launch((2,), (32,), [Buffer.of_array("x", x)])
    return x


@pytest.mark.parametrize(
    "saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n"), lambda text: text + "\0"]
)
def test_text_as_compilers_and_editors_save_it(ptx_text, saved):
    x = run(saved(ptx_text(BODY, outside=OUTSIDE)))
    assert (x.view(np.float32)[2], x[3]) == (-2, 3)


def test_a_place_names_the_call_that_it_was_inlined_by(ptx_text):
    module = parse(ptx_text(BODY, outside=OUTSIDE))
    place = module.place(module.functions["k"].body[-1])
    assert place.startswith("kernel.cu:9, called from kernel.cu:7 (st.global")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "line 1 .*'.version'"),
        ("__global__ void k() {}", "with which PTX starts"),
        ("\x7fELF\2\1", "with which PTX starts"),
        (".version 8.0\n.target sm_90\n.entry k() { ret;", "line 3 .*the end of the text"),
        (".version 8.0\n.address_size 32", "64-bit"),
        (".version 8.0\n.global .b8 x[99999999999];", "size of x"),
        (".version 8.0\n.entry k() " + "{" * 10_000, "nested"),
        (".version 8.0\n.target sm_90\n.entry other() { ret; }", "no kernel 'k'; it has other"),
    ],
    ids=range(8),
)
def test_what_is_not_a_kernel(text, words):
    with pytest.raises(InputError, match=words):
        run(text)


def test_oversized_text_is_refused_unread():
    with pytest.raises(InputError, match="at most 33,554,432"):
        parse(" " * (tokens.MAX_CHARACTERS + 1))


def test_calls_that_multiply_are_refused(ptx_text, monkeypatch):
    monkeypatch.setattr("zeroulp.simulator.ptx.linking.MAX_STATEMENTS", 5000)
    doubling = "".join(f".func f{i + 1}() {{ call f{i}; call f{i}; }}" for i in range(60))
    with pytest.raises(InputError, match="with its calls inlined"):
        run(ptx_text("call f60;", outside=".func f0() { }" + doubling))


def test_damaged_text_is_refused_or_runs_safely(ptx_text):
    parts, draw, refusals = re.findall(r"\w+|\W", ptx_text(BODY, outside=OUTSIDE)), random.Random(0), []
    odd = ["", "0", "-1", "99999999999999999999", "1e999", "é", "\0", '"', "/*", "_", "{}", "[", "!"]
    for _ in range(1500):
        damaged = list(parts)
        for _ in range(draw.choice((1, 1, 2, 5))):
            damaged[draw.randrange(len(damaged))] = draw.choice(draw.choice((parts, odd)))
        try:
            with contextlib.suppress(KernelError):
                run("".join(damaged))
        except InputError as error:
            refusals.append(str(error))
    assert 500 < len(refusals) < 1450
    assert max(map(len, refusals)) < 600


def test_all_of_an_inline_asm_has_the_line_of_its_statement():
    """Triton 3.8 numbers the lines of the asm string on from that line."""
    module = parse(""".version 8.0\n.target sm_90a\n.address_size 64\n.entry k() { .reg .b32 %r;
        .loc 1 12 9
        // begin inline asm
        .loc 1 12 9
        mov.u32 %r, 0;
        .loc 1 13 9
        mov.u32 %r, 1;
        // end inline asm
        .loc 1 20 9
        ret; }""")
    assert [x.source.line for x in module.functions["k"].body if hasattr(x, "source")] == [12, 12, 20]
