"""The presets for PyTorch and Triton, their cases, and the parts of the sweep that need no GPU."""

import json
import sys
from dataclasses import replace
from functools import cache, partial
from random import Random

import numpy as np
import pytest

import zeroulp
from benchmarks.sweep_libraries import SWEEPS, some_batches, some_heads, some_tiles
from zeroulp.conformance.observe.devices import DeviceChoice
from zeroulp.conformance.observe.host import from_numpy, to_numpy
from zeroulp.conformance.observe.libraries import calls, probes, watching
from zeroulp.conformance.observe.recordings import Recordings
from zeroulp.conformance.suites import libraries
from zeroulp.conformance.suites.runner import run_case
from zeroulp.simulator import InputError, gemm, torch_scaled_mm
from zeroulp.simulator.models.registry import get_model
from zeroulp.simulator.oracles import get_oracle

CASES = {case.name.removeprefix("libraries/"): case for case in libraries.cases()}


@cache
def recorded(name):
    seen = Recordings().observe(CASES[name])
    return seen.inputs, seen


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("tensor_bias", {"fused_bias": True}),
        ("row_bias", {"fused_bias": True}),
        ("tensor_long", {"fused_bias": True}),
        ("tensor_fast_long", {"split_length": None}),
        ("block_long", {"split_length": 2816}),
        ("tensor_extreme", {"plus_zero": False}),
        ("tensor_extreme", {"ftz": True}),
        ("tensor_long_extreme", {"plus_zero": True}),
        ("row_extreme", {"plus_zero": True}),
        ("row_fast_f32", {"scale_order": "a_first"}),
        ("row_block_f32", {"scale_order": "product"}),
        ("block_row_f32", {"scale_order": "a_first"}),
        ("block_row_f32", {"fused": False}),
    ],
    ids=str,
)
def test_a_recording_tells_the_recipe_from_its_neighbour(name, wrong, same_bits):
    (x, seen), params = recorded(f"scaled_mm_{name}"), CASES[f"scaled_mm_{name}"].params
    steps = get_model("torch.scaled_mm").bind(x, params | seen.params).plan.steps
    right = {name: getattr(steps, name) for name in get_model("gemm").searched}
    product = partial(gemm, **x, scaling=params["scaling"], out_dtype=params["out_dtype"])
    same_bits(product(**right), seen.outputs["out"])
    assert product(**right | wrong).tobytes() != seen.outputs["out"].tobytes()


@pytest.mark.parametrize("name", [name for name in CASES if name.endswith(("_f32", "row_bias"))])
def test_tensors_as_pytorch_takes_them_need_no_parameter(name):
    x, seen = recorded(name)
    x = x | {"b": x["b"].T, "scale_b": x["scale_b"].T}
    zeroulp.assert_exact(seen.outputs["out"], "torch.scaled_mm", **x, fast_accum="fast" in name)


@pytest.mark.parametrize(
    "name", ["matmul_f16_long", "scaled_mm_tensor_fast_long", "scaled_mm_row_block_long"]
)
def test_a_split_that_was_not_given_is_a_legal_difference(name):
    x, seen = recorded(name)
    with pytest.raises(zeroulp.MismatchError, match=f"legal difference.*={seen.params['split_length']}"):
        zeroulp.assert_exact(seen.outputs["out"], CASES[name].model, **x, **CASES[name].params)


def test_recordings_name_the_library_and_its_kernels():
    assert "Triton" in recorded("triton_e4m3")[1].origin["library"]
    seen = recorded("matmul_f16_long")[1]
    assert "PyTorch" in seen.origin["library"]
    assert "splitKreduce" in seen.origin["kernels"]


def test_a_mismatch_names_the_kernel_and_blames_nobody(tmp_path):
    (_, seen), case, store = recorded("matmul_f16_long"), CASES["matmul_f16_long"], Recordings(tmp_path)
    store.save(case, replace(seen, params={}))
    result = run_case(case, store, get_oracle())
    (cause,) = result.causes
    assert (result.status, cause.kind, cause.proved) == ("differs", "unmodelled", False)
    assert seen.origin["kernels"] in cause.text


@pytest.mark.parametrize("params", [{"split_length": "long"}, {"splits": 2}, []], ids=str)
def test_damaged_choices_are_an_error(tmp_path, params):
    case, store = CASES["matmul_f16"], Recordings(tmp_path)
    store.save(case, recorded("matmul_f16")[1])
    path = tmp_path / f"{case.name}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"params": params}))
    assert run_case(case, store, get_oracle()).status == "error"


def test_a_changed_call_is_stale():
    case = CASES["matmul_f16"]
    for change in ({"launch": partial(case.launch, b_layout="kn")}, {"inputs": CASES["matmul_bf16"].inputs}):
        assert run_case(replace(case, **change), Recordings(), get_oracle()).status == "stale"


def test_without_the_library_a_case_is_replayed_and_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(watching, "driver_version", lambda: "CUDA 13.0")
    devices = DeviceChoice("auto")
    result = run_case(CASES["int_mm"], devices.for_case(CASES["int_mm"]), get_oracle())
    assert (result.status, result.device) == ("exact", "recorded")
    assert "PyTorch is not installed" in devices.notes[-1]


@pytest.mark.parametrize(("k", "warned"), [(384, True), (512, False)])
def test_scales_that_pytorch_leaves_unpadded_are_a_hazard(k, warned):
    x = libraries.ordinary(calls.scaled_mm(4, 144, k, "block"))
    assert bool(get_model("torch.scaled_mm").hazards(**x)) == warned


@pytest.mark.parametrize(("m", "k", "coarsest"), [(1, 256, "block_row"), (4, 128, "row")])
def test_scales_that_fit_several_modes_take_the_coarsest(m, k, coarsest, same_bits):
    x = libraries.ordinary(calls.scaled_mm(m, 32, k, "row_block"))
    same_bits(
        torch_scaled_mm(**x, scaling="row_block", out_dtype="f32"),
        torch_scaled_mm(**x, scaling=coarsest, out_dtype="f32"),
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("scaled_mm_row_bias", {"bias": np.ones(3, np.float16)}, r"must be \[144\]"),
        ("scaled_mm_block_f32", {"fast_accum": True}, "no fast_accum with block scales"),
        ("matmul_f16", {"a": np.ones((3, 520), np.float32)}, "b is f16, but must be f32"),
        ("int_mm", {"a": np.ones((3, 4104), np.int16)}, "must be int8"),
        ("triton_e4m3", {"max_num_imprecise_acc": 48}, "multiple of 32"),
    ],
    ids=str,
)
def test_bad_arguments(name, change, message):
    with pytest.raises(InputError, match=message):
        get_model(CASES[name].model).function(**recorded(name)[0] | change)


@pytest.mark.parametrize("name", [name for name in SWEEPS if name != "default_decode"])
def test_a_sweep_runs_from_decoding_to_prefill(name):
    firsts = [next(iter(SWEEPS[name](Random(seed)).tensors.values())).shape[-2] for seed in range(100)]
    assert min(firsts) < 32 < 1024 < max(firsts)


@pytest.fixture
def torch(monkeypatch):
    """PyTorch, with what is uploaded staying on the CPU."""
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    return torch


def simulated(call, x, **choices):
    inputs = {name: to_numpy(name, tensor) for name, tensor in x.items()}
    return from_numpy(get_model(call.model).function(**inputs, **call.params, **choices), "torch")


def uploaded(call):
    return {name: from_numpy(x, "torch") for name, x in libraries.ordinary(call).items()}


@pytest.mark.parametrize("length", [None, 256, 2688])
@pytest.mark.parametrize(
    "call",
    [calls.matmul(2, 8, 3000, "bf16"), calls.scaled_mm(4, 16, 3008, "block", "f16", bias=True)],
    ids=["matmul", "scaled_mm"],
)
def test_the_probe_finds_the_split(torch, call, length):
    splitting = replace(call, launch=partial(simulated, call, split_length=length))
    assert probes.probe_split_length(splitting, uploaded(call)) == length


@pytest.mark.parametrize(
    ("call", "kernel"),
    [
        (
            calls.matmul(9, 70, 503, "bf16", bias=True),
            {"kernel": "s1688", "tile_k": 32, "split_length": 168, "reduction": "in_place"},
        ),
        (calls.matmul(9, 70, 250, "f16", batch=(2, 3)), {"kernel": "s16816", "tile_k": 128}),
        (calls.matmul(1, 70, 300, "tf32"), {"kernel": "gemvx", "lanes": 8, "tile_k": 1}),
        (calls.matmul(20, 70, 256, "f32"), {"kernel": "xmma_buffered", "lanes": 5}),
    ],
    ids=str,
)
def test_the_probe_finds_the_kernel(torch, call, kernel):
    picking = replace(call, launch=partial(simulated, call, **kernel))
    assert watching.choices(picking, uploaded(call)) == kernel


@pytest.mark.parametrize(
    "call",
    [
        calls.matmul(70, 40, 256, "f16", batch=(2, 3)),
        *(calls.scaled_mm(400, 400, 256, mode, bias=True) for mode in ("tensor", "block", "block_row")),
        calls.flash_attention(2, 4, 2, 40, 40, 64, "f16", causal=True),
    ],
    ids=str,
)
def test_a_part_of_a_problem_gives_that_part_of_its_output(torch, call):
    x = uploaded(call)
    x["out"] = simulated(call, x)
    part, _ = (some_heads if "q" in x else some_batches if x["out"].ndim > 2 else some_tiles)(
        x, Random(0), 1e6
    )
    got = part.pop("out")
    assert 0 < got.numel() < x["out"].numel()
    assert torch.equal(got, simulated(call, part))
