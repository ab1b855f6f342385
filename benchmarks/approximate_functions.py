"""Every approximate instruction on all its inputs, on a GPU and in the executor.

    python -m benchmarks.approximate_functions [--record] [FORM ...]

Both run the same PTX, which reduces the results of each 2^23 inputs to a 64-bit hash. With no GPU the
executor is held to the hashes that an H100 gave. `--record` stores this GPU's, with a sample of its results.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.needs import cupy_on_hopper
from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import find_gpu, import_cupy, require_hopper
from zeroulp.simulator.errors import ToolUnavailable
from zeroulp.simulator.formats import F32, FORMATS, bits
from zeroulp.simulator.ptx.arguments import Buffer
from zeroulp.simulator.ptx.kernels import Module
from zeroulp.simulator.ptx.toolchain import assemble

RECORDING = Path(__file__).parents[1] / "tests" / "data" / "approximate_functions.npz"
_LANES, _UNROLL = 32, 16

# A block is one warp, and takes one run of inputs. Each step of a lane's hash is one-to-one in the hash so
# far and in the result, so a single wrong result always shows.
_PTX = """
.version 8.0
.target sm_90a
.address_size 64

.visible .entry hashes(.param .u64 out, .param .u32 first_run) {{
  .reg .b{width} %a, %b, %y;
  .reg .b32 %input, %end, %scrambled, %i, %n;
  .reg .b64 %hash, %wide, %at;
  .reg .pred %more;
  ld.param.u32 %n, [first_run];
  mov.u32 %i, %ctaid.x;
  add.u32 %n, %n, %i;
  mov.u32 %input, %tid.x;
  mad.lo.u32 %i, %i, 32, %input;
  mad.lo.u32 %input, %n, {run}, %input;
  add.u32 %end, %input, {run};
  cvt.u64.u32 %hash, %input;
AGAIN:
{steps}
  setp.ne.u32 %more, %input, %end;
  @%more bra AGAIN;
  ld.param.u64 %at, [out];
  mad.wide.u32 %at, %i, 8, %at;
  st.global.u64 [%at], %hash;
  ret;
}}

.visible .entry results(.param .u64 out, .param .u64 first, .param .u64 second) {{
  .reg .b{width} %a, %b, %y;
  .reg .b32 %i, %n;
  .reg .b64 %at;
  mov.u32 %i, %ctaid.x;
  mov.u32 %n, %tid.x;
  mad.lo.u32 %i, %i, 32, %n;
  ld.param.u64 %at, [first];
  mad.wide.u32 %at, %i, {size}, %at;
  ld.global.b{width} %a, [%at];
  ld.param.u64 %at, [second];
  mad.wide.u32 %at, %i, {size}, %at;
  ld.global.b{width} %b, [%at];
  {instruction}
  ld.param.u64 %at, [out];
  mad.wide.u32 %at, %i, {size}, %at;
  st.global.b{width} [%at], %y;
  ret;
}}
"""
_SCRAMBLE = "mul.lo.u32 %scrambled, %input, 0x9E3779B1;"
_MIX = """
  mad.lo.u64 %hash, %hash, 0x9E3779B97F4A7C15, {result};
  shr.u64 %wide, %hash, 32;
  xor.b64 %hash, %hash, %wide;
  add.u32 %input, %input, 32;
"""


@dataclass(frozen=True)
class Form:
    opcode: str

    @property
    def type(self):
        return self.opcode.rpartition(".")[2]

    @property
    def width(self):
        return {"f64": 64, "f16": 16, "bf16": 16}.get(self.type, 32)

    @property
    def is_division(self):
        return self.opcode.startswith("div")

    @property
    def input_bits(self):
        return min(self.width, 32)

    @property
    def runs(self):
        """Of float32 inputs, a run has one sign and one exponent."""
        return 1 if self.width == 16 else 512

    @property
    def ptx(self):
        """The counted input is a division's divisor, and a float64's upper word. The rest is scrambled."""
        instruction = f"{self.opcode} %y, %a{', %b' if self.is_division else ''};"
        if self.is_division:
            step = f"{_SCRAMBLE} {self.opcode} %y, %scrambled, %input;"
        elif self.width == 64:
            step = f"{_SCRAMBLE} mov.b64 %a, {{%scrambled, %input}}; {instruction}"
        elif self.width == 16:
            step = f"cvt.u16.u32 %a, %input; {instruction}"
        else:
            step = f"{self.opcode} %y, %input;"
        if self.width == 64:
            step += _MIX.format(result="%y")
        else:
            step += f" cvt.u64.u{self.width} %wide, %y;" + _MIX.format(result="%wide")
        run, size = 2**self.input_bits // self.runs, self.width // 8
        return _PTX.format(
            width=self.width, size=size, run=run, steps=step * _UNROLL, instruction=instruction
        )

    def sample(self, count=512):
        """The bits of its operands: special values and the rules' edges, then any bits and useful values."""
        draws, element = Draws(self.type), self.type.removesuffix("x2")
        edges = [_edges(element)]
        if self.is_division:
            few = np.concatenate([special_values(F32), _beside(np.float32([2.0**-126, 1, 2.0**126]))])
            edges = [bits(x).ravel() for x in np.meshgrid(few, few)]
        operands = [np.concatenate([x, _drawn(draws, count, element)]) for x in edges]
        return [np.resize(x, len(x) + -len(x) % (2 * _LANES)).view(f"u{self.width // 8}") for x in operands]


FORMS = [
    *(
        Form(f"{name}{ftz}.f32")
        for name in (
            *(f"{name}.approx" for name in ("ex2", "lg2", "rcp", "sqrt", "rsqrt", "sin", "cos", "div")),
            "div.full",
        )
        for ftz in (".ftz", "")
    ),
    Form("tanh.approx.f32"),
    *(
        Form(name + packed)
        for name in ("ex2.approx.f16", "ex2.approx.ftz.bf16", "tanh.approx.f16", "tanh.approx.bf16")
        for packed in ("", "x2")
    ),
    *map(Form, ("rcp.approx.ftz.f64", "rsqrt.approx.ftz.f64", "rsqrt.approx.f64")),
]


def _beside(values):
    """The values and their neighbours, with both signs."""
    codes = bits(np.concatenate([values, -values]))
    return np.concatenate([codes - 1, codes, codes + 1]).view(values.dtype)


def _edges(type):
    if type == "f64":
        fields = (0, 1, 2, 1022, 1023, 1024, 2044, 2045, 2046, 2047)
        fractions = (0, 1, 2**32 - 1, 2**32, 2**51, 2**51 + 5, 2**52 - 1)
        return np.uint64([s << 63 | e << 52 | f for s in (0, 1) for e in fields for f in fractions])
    fmt = FORMATS[type]
    powers = [2.0**n for n in (*range(-9, 5), fmt.min_exponent, fmt.min_exponent - 1, fmt.bias - 1, fmt.bias)]
    limits = [-fmt.min_exponent, fmt.bias + 1, fmt.bias + fmt.fraction_bits - 1, fmt.bias + fmt.fraction_bits]
    values = np.array([*powers, *limits, *(n * np.pi / 2 for n in range(1, 5)), np.inf], fmt.dtype)
    return np.concatenate([bits(special_values(fmt)), bits(_beside(values))])


def _drawn(draws, count, type):
    if type == "f64":
        useful = draws.floats((count,), -10, 7).astype(np.float64) * draws.floats((count,), 0, 0)
    else:
        useful = draws.floats((count,), -10, 7, FORMATS[type])
    any_bits = draws.integers((useful.nbytes,), 0, 255).astype(np.uint8).view(useful.dtype)
    return np.concatenate([bits(any_bits), bits(useful)])


def in_executor(form, kernel, blocks, out, *arguments):
    """Nothing in these kernels can be fused, so the executor needs no machine code."""
    given = [Buffer.of_array("an array", x) if x.ndim else x.tobytes() for x in (out, *arguments)]
    Module(form.ptx, None).kernel(kernel).launch((blocks,), (_LANES,), given)
    return out


@cache
def _cubin(form):
    return assemble(form.ptx, "sm_90a")


def on_gpu(form, kernel, blocks, out, *arguments):
    cupy = import_cupy()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "form.cubin")).write_bytes(_cubin(form).image)
        function = cupy.RawModule(path=str(path)).get_function(kernel)
    given = [cupy.asarray(x) if x.ndim else x for x in (out, *arguments)]
    function((blocks,), (_LANES,), tuple(given))
    return given[0].get()


def hashes(launch, form, runs):
    """One for each of a range of runs: the sum of its lanes' hashes."""
    out = np.zeros((len(runs), _LANES), np.uint64)
    return launch(form, "hashes", len(runs), out, np.uint32(runs.start)).sum(axis=1)


def results(launch, form, operands):
    poisoned = np.full_like(operands[0], 0xDEAD)
    return launch(form, "results", len(poisoned) // _LANES, poisoned, operands[0], operands[-1])


def measure():
    """What this GPU gives, as the arrays of a recording."""
    cupy_on_hopper()
    arrays = {"gpu": np.array(f"{find_gpu().name}, {_cubin(FORMS[0]).assembler}")}
    for form in FORMS:
        arrays[f"{form.opcode} hashes"] = hashes(on_gpu, form, range(form.runs))
        arrays[f"{form.opcode} sample"] = results(on_gpu, form, form.sample())
    return arrays


def _has_hopper():
    try:
        require_hopper(find_gpu())
    except DeviceUnavailable:
        return False
    return True


def agrees(form, hardware):
    """Compare the executor with a GPU's arrays, and print a line."""
    start, want = time.perf_counter(), hardware[f"{form.opcode} hashes"]
    wrong_runs = np.flatnonzero(hashes(in_executor, form, range(form.runs)) != want)
    wrong = results(in_executor, form, form.sample()) != hardware[f"{form.opcode} sample"]
    first = f" (the first from {wrong_runs[0] << 23:#010x} on)" if len(wrong_runs) else ""
    print(
        f"{form.opcode:22} 2^{form.input_bits} inputs: {len(wrong_runs)} of {form.runs} hashes differ"
        f"{first}, and {wrong.sum()} of {len(wrong)} sampled results; {time.perf_counter() - start:.1f} s",
        flush=True,
    )
    return not (len(wrong_runs) or wrong.any())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("forms", nargs="*", metavar="FORM", help="such as div.full.f32; by default all")
    parser.add_argument("--record", action="store_true", help=f"replace {RECORDING.name}")
    options, known = parser.parse_args(arguments), [form.opcode for form in FORMS]
    if unknown := sorted({*options.forms} - {*known}):
        parser.error(f"unknown form {unknown[0]}; use one of {', '.join(known)}")
    is_live = options.record or _has_hopper()
    try:
        hardware = measure() if is_live else dict(np.load(RECORDING))
    except ToolUnavailable as error:
        parser.exit(3, f"{error}\n")
    if options.record:
        np.savez_compressed(RECORDING, **hardware)
    print(f"The executor against {hardware['gpu']} ({'live' if is_live else 'recorded'})")
    verdicts = [agrees(Form(opcode), hardware) for opcode in options.forms or known]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
