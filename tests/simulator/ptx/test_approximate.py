"""The executor's approximate instructions, against their definitions and against a recording of an H100."""

import numpy as np
import pytest

from benchmarks import approximate_functions as benchmark
from benchmarks.approximate_functions import FORMS, Form, hashes, in_executor, results
from zeroulp.conformance.inputs import Draws
from zeroulp.simulator import sfu
from zeroulp.simulator.arithmetic.sfu_operations import OPERATIONS
from zeroulp.simulator.ptx.syntax import PtxError

DEFINED = [form for form in FORMS if form.type != "f64"]


def each(forms):
    return pytest.mark.parametrize("form", forms, ids=lambda form: form.opcode)


def op_of(form):
    return form.opcode.removesuffix(".f32").removesuffix("x2")


def by_definition(form, operands):
    dtype = OPERATIONS[op_of(form)].fmt.dtype
    return sfu(*(x.view(dtype) for x in operands), op=op_of(form), oracle="numpy").view(operands[0].dtype)


@pytest.fixture(scope="module")
def h100():
    with np.load(benchmark.RECORDING) as stored:
        return dict(stored)


def test_every_instruction_of_the_model_is_measured():
    assert OPERATIONS.keys() - {*map(op_of, DEFINED)} == {"exp2f", "expf", "logf"}


@each(DEFINED)
def test_the_executor_equals_the_definition(form, same_bits):
    operands = form.sample(1 << 16 if form.type.endswith("x2") else 1 << 15)
    same_bits(results(in_executor, form, operands), by_definition(form, operands))


@each(DEFINED)
def test_the_definition_gives_the_recorded_results(form, h100, same_bits):
    same_bits(by_definition(form, form.sample()), h100[f"{form.opcode} sample"])


@each(FORMS)
def test_the_executor_gives_the_recorded_results(form, h100, same_bits):
    same_bits(results(in_executor, form, form.sample()), h100[f"{form.opcode} sample"])


@each(FORMS)
def test_the_executor_gives_the_recorded_hashes_of_two_runs(form, h100):
    """The one that starts at 1 or holds it, and any other."""
    for run in {min(127, form.runs - 1), Draws(form.opcode).integers((1,), 0, form.runs - 1).item()}:
        assert hashes(in_executor, form, range(run, run + 1)) == h100[f"{form.opcode} hashes"][run]


def test_the_benchmark_fails_where_one_result_is_wrong(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "_has_hopper", lambda: False)
    assert benchmark.main(["tanh.approx.f16"]) == 0
    spoil = "setp.eq.u32 %more, %input, 12345; @%more xor.b64 %wide, %wide, 1;"
    monkeypatch.setattr(benchmark, "_MIX", spoil + benchmark._MIX)
    assert benchmark.main(["tanh.approx.f16"]) == 1
    assert "1 of 1 hashes differ" in capsys.readouterr().out


@pytest.mark.parametrize(
    "opcode",
    ["tanh.approx.ftz.f32", "ex2.approx.ftz.f16", "ex2.approx.bf16x2", "rcp.approx.f64", "sin.approx.f16"],
)
def test_a_form_that_ptx_lacks_is_refused(opcode):
    with pytest.raises(PtxError, match="not modelled"):
        results(in_executor, Form(opcode), Form(opcode).sample())
