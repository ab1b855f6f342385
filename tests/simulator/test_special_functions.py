"""The special functions and divisions as instructions of a user's model, and as the model `sfu`."""

from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import numpy as np
import pytest
from safetensors.numpy import save_file

import zeroulp
from zeroulp import simulator
from zeroulp.conformance.gpu_oracle.form import GpuOracle
from zeroulp.conformance.inputs import Draws, special_values
from zeroulp.simulator import InputError, Model, sfu
from zeroulp.simulator.arithmetic import sfu_tables
from zeroulp.simulator.arithmetic.sfu_operations import OPERATIONS, Op
from zeroulp.simulator.formats import widen
from zeroulp.simulator.models.elementwise.sfu import sfu_float64
from zeroulp.simulator.oracles import get_oracle

ALL = slice(None)
X = Draws("x").floats((5, 40), -3, 2)
DIVISOR = Draws("divisor").floats((5, 40), -3, 2)
FUNCTIONS = {
    "ex2.approx.ftz": simulator.ex2,
    "ex2.approx": lambda x: simulator.ex2(x, ftz=False),
    "rcp.approx.ftz": simulator.rcp,
    "rcp.approx": lambda x: simulator.rcp(x, ftz=False),
    "lg2.approx.ftz": simulator.lg2,
    "lg2.approx": lambda x: simulator.lg2(x, ftz=False),
    "sqrt.approx.ftz": simulator.sqrt,
    "sqrt.approx": lambda x: simulator.sqrt(x, ftz=False),
    "rsqrt.approx.ftz": simulator.rsqrt,
    "rsqrt.approx": lambda x: simulator.rsqrt(x, ftz=False),
    "sin.approx": simulator.sin,
    "cos.approx": simulator.cos,
    "tanh.approx": simulator.tanh,
    "div.approx": simulator.div_approx,
    "div.approx.ftz": lambda a, b: simulator.div_approx(a, b, ftz=True),
    "div.full": simulator.div_full,
    "div.full.ftz": lambda a, b: simulator.div_full(a, b, ftz=True),
    "ex2.approx.f16": lambda x: simulator.ex2_16(x, "f16"),
    "ex2.approx.ftz.bf16": lambda x: simulator.ex2_16(x, "bf16"),
    "tanh.approx.f16": lambda x: simulator.tanh16(x, "f16"),
    "tanh.approx.bf16": lambda x: simulator.tanh16(x, "bf16"),
}


def operands_of(op):
    fmt = OPERATIONS[op].fmt
    x = np.concatenate(
        [special_values(fmt), Draws(op).floats((300,), -127, 127, fmt), X[0].astype(fmt.dtype)]
    )
    return (x, np.roll(x, 3)) if OPERATIONS[op].takes_divisor else (x,)


def normalised(a, b, *, rows=ALL, cols=ALL, oracle):
    """tanh(a / b) · rsqrt(b), for a column a and a row b."""
    x, y = a[rows], b[cols].T
    return oracle.mul(oracle.sfu("tanh.approx", oracle.sfu("div.full", x, y)), oracle.sfu("rsqrt.approx", y))


NORMALISED = Model("mylab.normalised", normalised)


def test_every_op_has_a_definition():
    assert [*OPERATIONS] == [*get_args(Op)]


@pytest.mark.parametrize("op", OPERATIONS)
def test_every_form_gives_the_definitions_bits(op, same_bits):
    operands = operands_of(op)
    want = sfu(*operands, op=op, oracle="numpy")
    assert want.dtype == OPERATIONS[op].fmt.dtype
    same_bits(sfu(*operands, op=op, oracle="cpu"), want)
    same_bits(GpuOracle.beside(get_oracle("cpu")).sfu(op, *operands), want)


@pytest.mark.parametrize("op", FUNCTIONS)
def test_a_plain_function_is_its_op_on_arrays_and_on_numbers(op, same_bits):
    operands = operands_of(op)
    want = sfu(*operands, op=op)
    same_bits(FUNCTIONS[op](*operands), want)
    same_bits(FUNCTIONS[op](*(float(x[-1]) for x in operands)), want[-1, ...])


@pytest.mark.parametrize("op", OPERATIONS)
def test_the_float64_reference_is_the_function_that_is_approximated(op):
    fmt = OPERATIONS[op].fmt
    operands = [np.array([0.625, 1.25, 2.5], fmt.dtype), np.float32(3)][: 1 + OPERATIONS[op].takes_divisor]
    errors = widen(sfu(*operands, op=op)) / sfu_float64(*operands, op=op) - 1
    assert np.abs(errors).max() < 2.0 ** -min(fmt.fraction_bits - 1, 14)


def test_a_divisor_is_broadcast(same_bits):
    same_bits(sfu(X, DIVISOR[:, :1], op="div.full"), simulator.div_full(X, DIVISOR[:, :1]))
    same_bits(sfu(X.T, 3.0, op="div.full"), simulator.div_full(X.T, 3.0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sfu(X, op="div.full"), "needs a divisor"),
        (lambda: sfu(X, X, op="sin.approx"), "takes no divisor"),
        (lambda: sfu(X, X[:2], op="div.full"), r"divisor has the shape \(2, 40\)"),
        (lambda: sfu(X, op="tanh.approx.f16"), "values that f16 cannot"),
        (lambda: sfu(X, op="tanh.approx.ftz"), "op is 'tanh.approx.ftz'"),
        (lambda: simulator.tanh16(1.0, "e4m3"), "f16 or bf16"),
        (lambda: get_oracle("cpu").sfu("rsqrt", X), "unknown special function 'rsqrt'"),
        (lambda: get_oracle("cpu").sfu("expf", X, X), "takes no divisor"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_users_model_is_traced():
    problem = NORMALISED.bind({"a": X[:, :1], "b": np.abs(DIVISOR[:, :1])}, {})
    steps = problem.trace((1, 2)).steps
    assert [step["op"] for step in steps] == ["div.full", "tanh.approx", "rsqrt.approx", "mul"]
    assert steps[0]["operands"] == [X[1, 0], abs(DIVISOR[2, 0])]
    assert steps[-1]["value"] == problem.predict(get_oracle())["out"][1, 2]


def test_a_users_model_runs_with_the_gpu_oracle(cupy, same_bits):
    inputs = {"a": X[:, :1], "b": np.abs(DIVISOR[:, :1])}
    want, gpu = zeroulp.predict(NORMALISED, **inputs, oracle="numpy"), GpuOracle.beside(get_oracle())
    same_bits(zeroulp.predict(NORMALISED, **inputs, oracle="gpu"), want)
    on_gpu = (gpu.take(x, np.arange(5)) for x in (X, DIVISOR))
    same_bits(gpu.sfu("div.full", *on_gpu), simulator.div_full(X, DIVISOR))


@pytest.mark.parametrize(
    ("op", "inputs", "operands"),
    [
        ("div.full", {"x": X, "divisor": DIVISOR * np.float32(2**124)}, " / "),
        ("rsqrt.approx.ftz", {"x": np.abs(X)}, "rsqrt.approx.ftz "),
        ("tanh.approx.f16", {"x": X.astype(np.float16)}, "tanh.approx.f16 "),
        ("tanh.approx", {"x": X.astype(np.float16)}, "tanh.approx "),
    ],
)
def test_a_dump_is_identified_checked_and_traced(cli, tmp_path, op, inputs, operands):
    save_file({**inputs, "out": sfu(**inputs, op=op)}, tmp_path / "dump.safetensors")
    assert op in [fit["params"]["op"] for fit in cli("identify", "dump.safetensors", "--json").json["fits"]]
    named = "dump.safetensors", "--model", "sfu", "--set"
    assert cli("check", *named, f"op={op}").code == 0
    assert cli("check", *named, "op=cos.approx").code != 0
    traced = cli("trace", *named, f"op={op}", "--at", "1,2")
    assert traced.code == 0
    assert operands in traced.out


def test_threads_that_ask_at_once_get_the_same_table(monkeypatch):
    monkeypatch.setattr(sfu_tables, "_loaded", sfu_tables.cache(sfu_tables._loaded.__wrapped__))
    with ThreadPoolExecutor(4) as pool:
        tables = [*pool.map(sfu_tables.table, ["rsqrt64h"] * 4)]
    assert len({x.ctypes.data for x in tables}) == 1
