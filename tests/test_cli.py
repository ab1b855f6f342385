import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import zeroulp
from zeroulp.conformance.bench import Benchmark
from zeroulp.conformance.bench.timing import Measurement
from zeroulp.conformance.dumps.readers.tensor_files import open_tensors, serialise
from zeroulp.conformance.files import write_atomically
from zeroulp.simulator import FORMATS
from zeroulp.simulator.formats import E4M3, bits
from zeroulp.simulator.models.registry import MODELS

MODEL = "lmdeploy.gemm_fp8"


@pytest.fixture
def good(fp8):
    return fp8 | {"out": zeroulp.predict(MODEL, **fp8)}


def write(tensors, name="c.safetensors", **metadata):
    metadata = {key: text for key, text in ({"model": MODEL} | metadata).items() if text is not None}
    Path(name).write_bytes(serialise({key: x for key, x in tensors.items() if x is not None}, metadata))
    return name


def refused(done, message):
    assert (done.code, done.out) == (2, "")
    assert message in done.err
    assert len(done.err.splitlines()) == 1


def test_run_from_recordings_says_so_and_leaves_a_report(cli):
    done = cli("run", "--device", "recorded", "-k", "ragged_ and not (f32 or LMDeploy)")
    assert done.code == 0
    assert "1 case replayed from recordings made on NVIDIA H100" in done.out
    assert "live" not in done.out
    (result,) = json.loads(Path("zeroulp-report/results.json").read_text())["results"]
    wanted = {
        "status": "exact",
        "device": "recorded",
        "elements": 129 * 203,
        "mismatches": 0,
        "first": [],
        "causes": [],
    }
    assert {key: result[key] for key in wanted} == wanted
    assert ElementTree.parse("zeroulp-report/junit.xml").find("testsuite").attrib["failures"] == "0"
    assert "replayed from" in Path("zeroulp-report/index.html").read_text(encoding="utf-8")


def test_no_recording_is_not_a_pass(cli):
    done = cli("run", "--device", "recorded", "--recordings", ".", "-k", "ties", "--json")
    assert (done.code, {result["status"] for result in done.json["results"]}) == (3, {"not run"})
    assert ElementTree.parse("zeroulp-report/junit.xml").find("testsuite").attrib["errors"] == "2"


@pytest.mark.parametrize(
    "expression", ["nothing_like_this", "ties and", "ties ties", "(ties", "()", "ties (f32)"]
)
def test_a_bad_selection(cli, expression):
    refused(cli("run", "-k", expression), "-k")


def test_check_finds_one_bit(cli, good):
    assert cli("check", write(good)).code == 0
    bits(good["out"])[4, 135] += 3
    done = cli("check", write(good), "--json", "--out", "report")
    (result,) = done.json["results"]
    assert (done.code, result["status"], result["device"], result["mismatches"]) == (
        1,
        "differs",
        "capture",
        1,
    )
    first = result["first"][0]
    assert (first["tensor"], first["index"], first["ulps"], first["got"]) == (
        "out",
        [4, 135],
        3,
        float(good["out"][4, 135]),
    )
    assert json.loads(Path("report/results.json").read_text()) == done.json


def test_check_walks_folders_and_goes_on_past_a_bad_file(cli, captures):
    Path("bad.safetensors").touch()
    done = cli("check", "bad.safetensors", captures, captures / "gemm", "--json")
    assert done.code == 2
    assert [result["status"] for result in done.json["results"]] == ["error"] + ["exact"] * len(
        [*captures.glob("*/*")]
    )


def test_flags_supply_and_override_the_metadata(cli, captures, good):
    assert cli("check", write(good, model=None), "--model", MODEL).code == 0
    fast = captures / "torch_scaled_mm" / "tensor_fast_f32_k512.safetensors"
    assert cli("check", fast, "--set", "fast_accum=False").code == 1
    assert cli("check", fast, "--model", "gemm").code == 0
    assert cli("check", fast, "--oracle", "numpy", "--json").json["results"][0]["oracle"] == "numpy"


def test_unused_tensors_are_named(cli, good):
    done = cli("check", write(good | {"bias": np.ones(3, np.float32)}))
    refused(done, "does not use bias")


def test_predict(cli, good, same_bits):
    source = write(good | {"out": None})
    assert cli("predict", source, "-o", "want.safetensors").code == 0
    same_bits(open_tensors(Path("want.safetensors")).read("out"), good["out"])
    assert cli("predict", source, "-o", "want.safetensors", "--rows", "4,0:2", "--cols", "-3:").code == 0
    same_bits(open_tensors(Path("want.safetensors")).read("out"), good["out"][[4, 0, 1], -3:])
    refused(cli("predict", source, "-o", source), "would be lost")
    refused(cli("predict", source, "-o", "."), "not a regular file")
    for name in ("want.npy", "want.NPZ", "want.pt", "want.bin"):
        refused(cli("predict", source, "-o", name), "end its name in .safetensors")
        assert not Path(name).exists()
    refused(cli("predict", source, "-o", "x", "--rows", "5"), "rows 0 to 4")


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_survives_a_capture(cli, name):
    x = np.linspace(0.3, 5, 7, dtype=np.float32)
    zeroulp.capture("c.safetensors", "convert", x=x, out=zeroulp.predict("convert", x=x, out_dtype=name))
    assert cli("check", "c.safetensors", "--json").json["results"][0]["params"] == {"out_dtype": name}
    assert cli("check", "c.safetensors").code == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:5], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "oversized"),
        (lambda data: b"\xff" * 8 + data[8:], "not a safetensors file"),
        (lambda data: data.replace(b'"shape"', b'"shope"'), "header is damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_files(cli, good, damage, message):
    path = Path(write(good))
    path.write_bytes(damage(path.read_bytes()))
    refused(cli("check", path), message)
    refused(cli("predict", path, "-o", "out.safetensors"), message)
    assert os.listdir() == [path.name]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(at=st.integers(0, 400), byte=st.sampled_from(b'0189-,:"[]{}eF\x00\xff'))
def test_a_changed_header_never_crashes(cli, good, at, byte):
    data = bytearray(serialise(good, {"model": MODEL}))
    data[at] = byte
    Path("c.safetensors").write_bytes(data)
    assert cli("check", "c.safetensors").code in (0, 1, 2)


def test_what_is_too_large_is_refused(cli):
    tall = np.zeros((10**6, 1), E4M3.dtype)
    refused(cli("predict", write({"a": tall, "b": tall}, model="gemm"), "-o", "x"), "too large")


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"out": None}, {}, "nothing to compare"),
        ({"scale_b": None}, {}, "needs the tensor scale_b"),
        ({"b": np.zeros((136, 256), E4M3.dtype)}, {}, "with one K"),
        ({"b": np.zeros((272, 136), E4M3.dtype)}, {"params": '{"b_layout": "nk"}'}, "set b_layout to kn"),
        ({"scale_b": np.zeros((3, 3), np.float32)}, {}, "[5, 3] and [2, 3]"),
        ({}, {"params": '{"bogus": null}'}, "no parameter 'bogus'"),
        ({"out": np.zeros((136, 5), np.float32)}, {}, "these inputs give [5, 136]"),
        ({}, {"model": "lmdeploy.gemm_f8"}, "did you mean lmdeploy.gemm_fp8"),
        ({}, {"model": None}, "--model"),
        ({}, {"params": "[1]"}, "JSON object"),
        ({}, {"params": '{"splits": 2}'}, "no parameter 'splits'"),
        ({}, {"params": '{"rows": [0]}'}, "no parameter 'rows'"),
        ({}, {"zeroulp_format": "2"}, "update zeroulp"),
    ],
)
def test_bad_captures(cli, good, tensors, metadata, message):
    refused(cli("check", write(good | tensors, **metadata)), message)


def test_bad_usage(cli, good):
    refused(cli("check", "."), "nothing to compare")
    refused(cli("check", "missing.safetensors"), "no such file")
    refused(cli("check", write(good), "--set", "arch"), "KEY=VALUE")
    refused(cli("check", write(good), "--oracle", "fast"), "unknown oracle")
    refused(cli("run", "--out", write(good)), "cannot make the folder")
    refused(cli("run", "--recordings", "missing"), "no such folder")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "kept"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(zeroulp.InputError, match="No space left"):
        write_atomically(path, "new")
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["kept"])


def test_models_and_doctor(cli):
    listed = {model["name"]: model for model in cli("models", "--json").json["models"]}
    assert {"convert", "gemm", "torch.scaled_mm", MODEL} <= set(listed)
    assert "fast_accum" in cli("models", "--details").out
    checks = {check["name"]: check["ok"] for check in cli("doctor", "--json").json["checks"]}
    assert checks["recordings"]
    assert checks["live"] == (checks["gpu"] and checks["compiler"])


def test_bench_measures_the_oracle_beside_numpy(cli, monkeypatch):
    monkeypatch.setattr("zeroulp.conformance.bench.oracle._SIZE", 128)
    (measured,) = cli("bench", "-k", "oracle/fp8", "--json").json["benchmarks"]
    assert measured["mismatches"] == 0
    assert min(measured["ours"], measured["peer"]) > 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_not_a_mismatch():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "zeroulp", "models", "--json"]
        done = subprocess.run(
            command, stdout=full, stderr=subprocess.PIPE, text=True, cwd=Path(__file__).parents[1]
        )
    assert (done.returncode, len(done.stderr.splitlines())) == (3, 1)


def test_the_semaphore_command(cli):
    assert cli("semaphore", "--splits", "2", "--json").code == 0
    refused(cli("semaphore", "--splits", "0"), "splits")


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "zeroulp", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[1])
    assert "record" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"typer", "numpy", "numba", "matplotlib", "cupy"} == {"typer"}


def test_models_lists_one_alone(cli):
    assert [model["name"] for model in cli("models", "--model", "sfu", "--json").json["models"]] == ["sfu"]
    assert "did you mean gemm?" in cli("models", "--model", "gem").err


def test_models_lists_our_models_with_their_own_evidence(cli):
    listed = {model["name"]: model for model in cli("models", "--json").json["models"]}
    assert not [name for name in MODELS if "user's model" in listed[name]["evidence"]]
    assert [x["values"] for x in listed["torch.matmul"]["params"] if x["name"] == "arch"] == ["hopper"]


def test_a_piped_bench_prints_each_result_before_the_next_begins(cli, monkeypatch):
    def second():
        raise KeyboardInterrupt

    benchmarks = [
        Benchmark("first", lambda: Measurement("s", 2.0, 4.0, "peer", 0)),
        Benchmark("second", second),
    ]
    monkeypatch.setattr("zeroulp.commands.bench.all_benchmarks", lambda: benchmarks)
    assert cli("bench").out.startswith("first s 2 4 2× 0 peer")
