"""Our own kernels, from their CUDA source and through their launchers, against what an H100 gave."""

import re
from dataclasses import asdict, replace

import pytest

from zeroulp.conformance.observe.observations import BrokenRule
from zeroulp.conformance.observe.recordings import Recordings
from zeroulp.conformance.planted.edits import Fault
from zeroulp.conformance.planted.planting import EditedKernel, all_planted, assess, observe_simulated
from zeroulp.conformance.suites import all_cases
from zeroulp.simulator.oracles import get_oracle

CASES = {case.name: case for case in all_cases()}
PART = (
    "gemm_fp8/ragged_f32",
    "split_k/cancel_4_groups_f16",
    "gemm_int8/visitor_f32",
    "quantize_fp8/rows_bf16",
    "append_kv/bf16_u4",
    "attention/gpt2_u8",
)


@pytest.mark.parametrize("name", PART)
def test_a_case_has_its_recorded_bits(simulation, same_bits, name):
    seen, recorded = simulation.for_case(CASES[name]).observe(CASES[name]), Recordings().observe(CASES[name])
    assert (seen.defects, seen.notes, seen.outputs.keys()) == ([], [], recorded.outputs.keys())
    for output, want in recorded.outputs.items():
        same_bits(seen.outputs[output], want)


@pytest.mark.usefixtures("simulation")
def test_the_command_says_that_it_simulated(cli):
    done = cli("run", "--device", "simulated", "-k", "append_kv/f16_f16", "--json")
    (result,) = done.json["results"]
    assert (done.code, result["status"], result["device"]) == (0, "exact", "simulated")
    assert result["origin"]["gpu"] == "a simulated H100"


@pytest.mark.usefixtures("simulation")
def test_a_planted_fault_is_caught_and_named():
    (planted,) = (one for one in all_planted() if one.name == "fp8_gemm/truncated")
    entry = assess(planted, observe_simulated(planted), "simulated", get_oracle())
    assert (entry.status, entry.named, entry.device) == ("caught", "proved", "simulated")


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("block_mma.cuh", "    });\n    __syncthreads();", "});"), ("epilogue.cuh", "st.release", "st.relaxed")],
    ids=["rearrangement", "missing-release"],
)
def test_a_race_is_found_with_no_warp_made_late(simulation, file, old, new):
    case, fault = CASES["split_k/uneven_splits"], Fault("race", "race", "", file, {old: new})
    device = replace(simulation.for_case(case), edit=lambda x: EditedKernel(**asdict(x), fault=fault))
    with pytest.raises(BrokenRule, match="race") as raised:
        device.observe(case)
    assert len(re.findall(rf", at \S*{file}:\d+", raised.value.causes[0].text)) >= 2
