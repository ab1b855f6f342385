"""What can be checked of the oracle on the GPU, and of the soak, without a GPU."""

import re
import struct
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import zeroulp
from benchmarks import soak, soak_problems
from zeroulp.conformance import gpu_oracle
from zeroulp.conformance.gpu_oracle.instructions import KERNELS, takes
from zeroulp.conformance.suites import all_cases
from zeroulp.conformance.suites import gpu_oracle as suite
from zeroulp.device import DeviceUnavailable
from zeroulp.device.compiler import compile_cubin
from zeroulp.device.kernels.attention import attention_kernel
from zeroulp.device.probes import steps as step_probes
from zeroulp.simulator.architectures import ARCHITECTURES
from zeroulp.simulator.arithmetic import tensor_core
from zeroulp.simulator.formats import F16, bits
from zeroulp.simulator.oracles import get_oracle

MODEL = "lmdeploy.gemm_fp8"
MATRIX_OPCODES = {0x37: "IMMA", 0x3C: "HMMA", 0x3D: "BMMA", 0x3F: "DMMA"}
MATRIX_OPCODES |= {0x1F0: "HGMMA", 0x1F1: "IGMMA", 0x1F2: "BGMMA", 0x1F3: "QGMMA"}


def ptx_of(kernel):
    nvrtc, headers = pytest.importorskip("cuda.bindings.nvrtc"), kernel.sources
    source, flags = headers.pop(kernel.file).encode(), [flag.encode() for flag in kernel.flags]
    texts, names = ([x.encode() for x in part] for part in (headers.values(), headers))
    _, program = nvrtc.nvrtcCreateProgram(source, b"kernel.cu", len(names), texts, names)
    assert not int(*nvrtc.nvrtcCompileProgram(program, len(flags), flags))
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.decode()


def matrix_instructions(kernel):
    """Those in the PTX and in the cubin, where the low 9 of an instruction's 128 bits are its opcode."""
    in_ptx, (cubin, _) = set(re.findall(r"\b\w*mma\b", ptx_of(kernel))), compile_cubin(kernel)
    (table,), (count,) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<H", cubin, 0x3C)
    sections = [struct.unpack_from("<8xQ8xQQ", cubin, table + 64 * i) for i in range(count)]
    code = b"".join(cubin[start : start + size] for flags, start, size in sections if flags & 4)  # executable
    opcodes = set((np.frombuffer(code, "<u2")[::8] & 0x1FF).tolist())
    return in_ptx, {name for opcode, name in MATRIX_OPCODES.items() if opcode in opcodes}


@pytest.mark.parametrize("method", ["simt", "tables", "mma"])
def test_only_one_method_of_attention_has_matrix_instructions(method):
    kernel = attention_kernel("f16", "u4", 128, 2, 2, True, False, method)
    assert all(
        bool(found) == (method == "mma") for found in matrix_instructions(replace(kernel, target="sm_90a"))
    )


@pytest.mark.parametrize("target", ["sm_75", "sm_90", "sm_120"])
def test_the_compiled_oracle_has_no_matrix_instruction(target):
    assert matrix_instructions(replace(KERNELS["chain"], target=target)) == (set(), set())


@pytest.mark.parametrize(("instruction", "opcode"), [("mma", "HMMA"), ("wgmma", "HGMMA")])
def test_a_matrix_instruction_would_be_seen(instruction, opcode):
    kernel = step_probes.kernel_for(instruction, "f16", "f16", "f16", 16)
    assert matrix_instructions(kernel) == ({instruction}, {opcode})


def test_it_shares_no_source_with_the_kernels_under_test():
    ((file, text),) = {source for kernel in KERNELS.values() for source in kernel.sources.items()}
    assert not re.search(r"#\s*include|\basm\b", text)
    others = [case.kernel for case in all_cases() if not case.name.startswith("gpu_oracle/")]
    assert file not in {name for kernel in others for name in getattr(kernel, "sources", ())}


def test_the_suite_holds_every_row_that_it_takes():
    def arithmetic(core):
        return replace(core, instruction="", evidence="")

    rows = {arithmetic(core) for cores in ARCHITECTURES.values() for core in cores if takes(core)}
    assert rows == {*map(arithmetic, suite.distinct_cores().values())}
    assert all(core.floor_exponent <= core.accumulator.min_exponent for core in rows)  # the kernel assumes so


@pytest.mark.parametrize("name", suite.distinct_cores())
def test_the_hard_inputs_tell_a_row_from_its_neighbours(name):
    core = suite.distinct_cores()[name]
    x = suite.chain_inputs(core)

    def outputs(core):
        steps = [tensor_core.chain(*step, core) for step in zip(x["a"], x["b"], x["c"], strict=True)]
        return b"".join(
            map(np.ndarray.tobytes, [*steps, tensor_core.chain(x["long_a"], x["long_b"], None, core)])
        )

    changes = [{"aligned_bits": core.aligned_bits + 1}, {"kept_bits": core.kept_bits - 1}]
    changes.append({"products": core.products // 2})
    if core.operands in (("bf16",), ("f32",)) or (core.operands, core.accumulator) == (("f16",), F16):
        changes.append({"floor_exponent": core.floor_exponent - 20})  # other products never lie below it
    assert [change for change in changes if outputs(replace(core, **change)) == outputs(core)] == []


@pytest.fixture
def stand_in(monkeypatch):
    """A GPU form that is the CPU's under another name. It lists the outputs of each chain."""
    chains, cpu = [], get_oracle("cpu")

    def chain(a, b, c, core):
        chains.append(len(a) * len(b))
        return cpu.chain(a, b, c, core)

    monkeypatch.setattr(gpu_oracle, "_require_gpu", lambda: None)
    monkeypatch.setattr(gpu_oracle.GpuOracle, "beside", lambda _: replace(cpu, name="gpu", chain=chain))
    return chains


@pytest.fixture
def file(fp8, tmp_path):
    out = zeroulp.predict(MODEL, **fp8, oracle="cpu")
    zeroulp.capture(tmp_path / "call.safetensors", MODEL, **fp8, out=out)
    return tmp_path / "call.safetensors"


@pytest.mark.usefixtures("stand_in")
def test_auto_gives_the_gpu_large_products_only(cli, file, monkeypatch):
    def ran(*options):
        commands = ("check", file), ("predict", file, "-o", "want.safetensors"), ("run", "-k", "fp8/k32")
        found = set()
        for command in commands:
            document = cli(*command, *options, "--json").json
            name = document.get("results", [document])[0]["oracle"]
            assert ("The oracle ran on the GPU" in cli(*command, *options).out) == (name == "gpu")
            found.add(name)
        return found

    monkeypatch.setattr("zeroulp.commands.verdicts.ReportFolder.write", lambda *_: "")
    monkeypatch.setattr("zeroulp.commands.verdicts.studies_for", lambda *_: None)
    assert (ran(), ran("--oracle", "gpu")) == ({"cpu"}, {"gpu"})
    monkeypatch.setattr(gpu_oracle, "LARGE_PRODUCT", 100_000)
    assert (ran(), ran("--oracle", "cpu")) == ({"gpu"}, {"cpu"})


def test_a_failure_names_the_gpu_and_is_diagnosed_on_the_cpu(stand_in, fp8):
    got = zeroulp.predict(MODEL, **fp8, oracle="gpu")
    one_prediction = len(stand_in)
    bits(got)[2] ^= 1
    with pytest.raises(zeroulp.MismatchError, match="the oracle ran on the GPU") as failure:
        zeroulp.assert_exact(got, MODEL, **fp8, oracle="gpu")
    assert failure.value.result["place"]
    assert len(stand_in) == 2 * one_prediction > 0


def test_a_row_that_it_does_not_take_is_done_on_the_cpu(stand_in, fp8):
    with pytest.raises(zeroulp.MismatchError) as failure:
        zeroulp.assert_exact(np.zeros((5, 136), "f4"), "gemm", **fp8, instruction="mma", oracle="gpu")
    assert (failure.value.result["oracle"], stand_in) == ("cpu", [])


def test_with_no_gpu_auto_carries_on_and_gpu_is_refused(cli, file, monkeypatch):
    def find_gpu():
        raise DeviceUnavailable("no NVIDIA driver is installed")

    monkeypatch.setattr(gpu_oracle, "find_gpu", find_gpu)
    monkeypatch.setattr(gpu_oracle, "LARGE_PRODUCT", 1)
    done = cli("check", file, "--json")
    assert (done.code, done.json["results"][0]["oracle"]) == (0, "cpu")
    done = cli("check", file, "--oracle", "gpu")
    assert (done.code, len(done.err.splitlines())) == (3, 1)
    assert "no NVIDIA driver" in done.err


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("wrong_bits", [0, 1])
def test_the_soak_fails_on_one_wrong_bit(wrong_bits, monkeypatch, capsys):
    def kernel(config, **arguments):
        out = zeroulp.predict(MODEL, **arguments)
        bits(out)[-1, -1] ^= wrong_bits
        return out

    build = partial(soak_problems.fp8, grouped=True, out_dtype="bf16", config=None)
    monkeypatch.setattr(soak, "KERNELS", {"fp8": (1, [build])})
    monkeypatch.setattr(soak, "find_gpu", lambda: SimpleNamespace(name="", capability=(9, 0)))
    monkeypatch.setattr(soak_problems, "_shape", lambda draw: (20, 30, 200))
    monkeypatch.setattr(soak_problems, "all_to_cupy", dict)
    monkeypatch.setattr(soak_problems.device, "gemm_fp8", kernel)
    assert soak.main(["--outputs", "1000", "--processes", "1"]) == wrong_bits
    assert re.search(rf"\nall +2 +1,200 +1,200 +{2 * wrong_bits}\n", capsys.readouterr().out)
