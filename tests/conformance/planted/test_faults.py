import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest

from zeroulp.conformance.diagnosis.kinds import Kind
from zeroulp.conformance.observe.recordings import SHIPPED_RECORDINGS, Recordings
from zeroulp.conformance.planted.planting import all_planted, assess, controls, observe_cases
from zeroulp.simulator.oracles import get_oracle

RECORDED, PLANTED = Recordings(SHIPPED_RECORDINGS / "faults"), all_planted()


def replayed(planted):
    return assess(planted, observe_cases(planted, RECORDED), "recorded", get_oracle())


def test_every_kind_is_planted_and_recorded_on_an_h100():
    assert {planted.fault.kind for planted in PLANTED} == set(get_args(Kind))
    entries = {f"{path.parent.name}/{path.stem}": path for path in RECORDED.folder.glob("*/*.json")}
    assert sorted(entries) == sorted(case.name for one in PLANTED + controls(PLANTED) for case in one.cases)
    assert all("H100" in json.loads(path.read_text())["origin"]["gpu"] for path in entries.values())


@pytest.mark.parametrize("planted", PLANTED, ids=lambda planted: planted.name)
def test_each_fault_is_caught_and_named_from_its_outputs(planted):
    entry = replayed(planted)
    assert entry.status == "caught"
    if planted.fault.kind == "race":
        assert entry.named
    else:
        first = entry.causes[0]
        assert (first.kind, first.proved) == (planted.fault.kind, True)
        assert first.legal == (planted.fault.kind == "reduction_order")


@pytest.mark.parametrize("control", controls(PLANTED), ids=lambda control: control.name)
def test_every_check_passes_the_unedited_kernel(control):
    entry = replayed(control)
    assert (entry.status, set(entry.checks.values())) == ("survived", {False})


def test_a_changed_edit_is_stale():
    planted = PLANTED[0]
    edits = {old: new + ";" for old, new in planted.fault.edits.items()}
    assert replayed(replace(planted, fault=replace(planted.fault, edits=edits))).status == "stale"


def test_the_command_and_a_survivor(cli):
    done = cli("faults", "-k", "fp8_gemm/truncated", "--device", "recorded")
    assert (done.code, "1 of 1 faults caught" in done.out, "replayed" in done.out) == (0, True, True)
    assert Path("zeroulp-report/faults.png").read_bytes().startswith(b"\x89PNG")

    shutil.copytree(RECORDED.folder, "mine/faults")
    planted = next(planted for planted in PLANTED if planted.name == "fp8_gemm/truncated")
    right = observe_cases(controls([planted])[0], RECORDED)
    for case, seen in zip(planted.cases, right, strict=True):
        Recordings(Path("mine/faults")).save(case, seen)
    done = cli("faults", "-k", planted.name, "--device", "recorded", "--recordings", "mine", "--json")
    assert (done.code, done.json["faults"][0]["status"]) == (1, "survived")
    assert cli("faults", "-k", planted.name, "--device", "recorded", "--recordings", ".").code == 3
    assert cli("faults", "-k", "nothing_like_this").code == 2
