"""The split-K semaphore: the protocol, its faults, their timelines and the command."""

import json
import random
from dataclasses import replace
from itertools import permutations

import pytest

from zeroulp.commands import semaphore as semaphore_command
from zeroulp.simulator.errors import InputError
from zeroulp.simulator.semaphore.interleavings import explore, lock_order, sample
from zeroulp.simulator.semaphore.protocol import FAULTS, Protocol, ordered_sum, partial_sums, with_fault

SHORTEST = {
    "missing-release": ("wrong bits", 8),
    "dirty-lock": ("wrong bits", 5),
    "too-few-locks": ("wrong bits", 9),
    "never-reset": ("wrong bits", 14),
    "atomic-sum": ("wrong bits", 6),
    "launch-order": ("deadlock", 1),
}


def command(splits=4, tiles=2, resident=None, fault=None, runs=200, seed=0, out=None, quiet=True):
    return semaphore_command.semaphore(splits, tiles, resident, fault, runs, seed, out, False, quiet=quiet)


def test_the_oracle_adds_to_zero_unless_there_is_one_split():
    minus_zero, subnormal = 0x80000000, 1
    assert ordered_sum((minus_zero,)) == minus_zero
    assert ordered_sum((minus_zero, minus_zero)) == ordered_sum((subnormal, subnormal)) == 0


@pytest.mark.parametrize("splits", [2, 3, 4, 5, 6])
def test_only_the_first_two_values_commute(splits):
    for tile, launch in (0, 0), (1, 0), (0, 1):
        values = partial_sums(splits, tile, launch)
        same = {order for order in permutations(values) if ordered_sum(order) == ordered_sum(values)}
        assert same == {values, (values[1], values[0], *values[2:])}


def test_wrong_orders_of_64_values_change_the_bits():
    values, draw = partial_sums(64, 0, 0), random.Random(0)
    for i, j in [(i, i + 1) for i in range(1, 63)] + [draw.sample(range(1, 64), 2) for _ in range(30)]:
        swapped = list(values)
        swapped[i], swapped[j] = swapped[j], swapped[i]
        assert ordered_sum(tuple(swapped)) != ordered_sum(values)


@pytest.mark.parametrize("order", ["grid", "tile"])
@pytest.mark.parametrize("tiles", [1, 2])
@pytest.mark.parametrize("splits", [1, 2, 3, 4])
def test_every_interleaving_is_right(splits, tiles, order):
    want = tuple(ordered_sum(partial_sums(splits, tile, 0)) for tile in range(tiles))
    for resident in range(1, splits * tiles + 1):
        found = explore(Protocol(splits, tiles, resident, order))
        assert found.counterexample is None
        assert {(end.outputs, end.locks) for end in found.ends} == {(want, (0,) * tiles)}


def test_a_workspace_can_be_used_again():
    found = explore(Protocol(3, 2, 4, launches=2))
    assert found.counterexample is None
    assert {end.launch for end in found.ends} == {1}


def test_any_launch_order_deadlocks_exactly_when_waiters_can_fill_every_place():
    for resident in range(1, 7):
        found = explore(Protocol(3, 2, resident, "any")).counterexample
        assert (found and (found.failure.kind, len(found.steps))) == (
            ("deadlock", resident) if resident <= 4 else None
        )


def test_a_store_may_become_visible_without_a_release():
    protocol = Protocol(2, 1, 2, fault="missing-release")
    state = protocol.initial()
    for action in "start", "add", "store", "post", "start", "acquire", "visible", "add", "output", "reset":
        state = protocol.take(state, next(step for step in protocol.steps(state) if step.action == action))
    assert not protocol.steps(state)
    assert protocol.failure(state, stuck=True) is None


def test_other_kinds_of_failure():
    assert explore(Protocol(2, 1, 2, fault="never-reset")).counterexample.failure.kind == "lock left dirty"
    assert explore(with_fault("too-few-locks", 2, 2, 1)).counterexample.failure.kind == "deadlock"


@pytest.mark.parametrize("fault", FAULTS)
def test_no_schedule_fails_sooner_than_the_counterexample(fault):
    protocol = with_fault(fault, FAULTS[fault].splits, FAULTS[fault].tiles)
    found = explore(protocol).counterexample
    assert (found.failure.kind, len(found.steps)) == SHORTEST[fault]
    states = {protocol.initial()}
    for _ in found.steps:
        assert not any(protocol.failure(state, stuck=not protocol.steps(state)) for state in states)
        states = {protocol.take(state, step) for state in states for step in protocol.steps(state)}


@pytest.mark.parametrize(("splits", "tiles"), [(4, 2), (6, 16)])
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_caught_on_larger_grids(fault, splits, tiles):
    code, document = command(splits, tiles, fault=fault)
    (search,) = document["searches"]
    assert (code, search["exhaustive"]) == (0, splits == 4)
    assert search["counterexample"]["steps"]


def test_random_schedules_follow_their_seed():
    protocols = [with_fault("atomic-sum", 9, 3)]
    assert sample(protocols, 5, 1) == sample(protocols, 5, 1) != sample(protocols, 5, 2)


@pytest.mark.parametrize("splits", [1, 2, 5, 8, 9, 64])
def test_lock_order(splits):
    assert lock_order(splits) == list(range(splits))


def test_the_command_proves_the_protocol_and_draws_each_fault(tmp_path, capsys):
    code, document = command(out=tmp_path, quiet=False)
    assert code == 0
    assert json.loads(json.dumps(document, allow_nan=False)) == document
    right, *faults = document["searches"]
    assert (right["exhaustive"], right["resident"], right["counterexample"]) == (True, [1, 8], None)
    assert {s["name"]: len(s["counterexample"]["steps"]) for s in faults} == {
        name: steps for name, (_, steps) in SHORTEST.items()
    }
    text = capsys.readouterr().out
    assert "adds the buffer's NaN" in text
    assert "The protocol holds (exhaustive search), and 6 of 6 faults are caught." in text
    assert (tmp_path / "index.html").read_text().count("data:image/png") == len(FAULTS)
    assert all((tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG") for name in FAULTS)


def test_a_random_search_says_so_and_long_timelines_are_cut(capsys):
    assert command(7, 3, runs=21, quiet=False)[0] == 0
    assert "Random search of 21 schedules (seed 0)" in capsys.readouterr().out
    assert command(16, 2, fault="missing-release", quiet=False)[0] == 0
    assert "earlier steps left out" in capsys.readouterr().out


def test_a_fault_that_does_not_show_exits_with_1(capsys):
    code, document = command(splits=2, fault="atomic-sum")
    assert (code, document["passed"], capsys.readouterr().out) == (1, False, "")
    assert "3 splits" in document["verdict"]


def test_a_broken_protocol_exits_with_1(monkeypatch):
    monkeypatch.setattr(semaphore_command, "Protocol", lambda *sizes: replace(Protocol(*sizes), order="any"))
    code, document = command(splits=2)
    assert code == 1
    assert "FAILS" in document["verdict"]


@pytest.mark.parametrize(
    "bad",
    [
        {"splits": 0},
        {"splits": 10**12},
        {"tiles": -1},
        {"tiles": 10**12},
        {"resident": 0},
        {"fault": "typo"},
        {"fault": ""},
        {"runs": 0},
        {"runs": 10**12},
        {"seed": -1},
    ],
    ids=str,
)
def test_bad_input_is_refused_before_any_work(bad, tmp_path):
    with pytest.raises(InputError, match=f"{next(iter(bad))}.*; (give|choose)"):
        command(**bad, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()
