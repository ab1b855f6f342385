"""Random kernels against an H100's outputs: some for every instruction, and those that once differed."""

import json
import lzma
from pathlib import Path

import numpy as np
import pytest

import zeroulp
from benchmarks.random_kernels.corpus import module_text, replay, written
from zeroulp.simulator.ptx.instructions.table import DEFINITIONS, definition_of

RECORDING = json.loads(
    lzma.decompress((Path(__file__).parents[2] / "data" / "random_kernels.json.xz").read_bytes())
)
DOUBTS = {
    "chains_10": "shift by another register",
    "chains_59": "at least 0",
    "chains_96": "lose a sign",
    "chains_118": "miss a divisor of 0",
    "chains_132": "overwritten registers",
    "chains_136": "at least 0",
    "chains_20107": "skip the first conversion",
    "chains_20190": "negate -32768",
    "fusing_10005": "no machine code of its own",
    "fusing_10119": "moved a flush",
    "fusing_10451": "could not be told",
    "fusing_10574": "payload of a NaN",
    "fusing_20746": "payload of a NaN",
    "fusing_21015": "payload of a NaN",
    "fusing_30559": "could not be told",
    "fusing_31018": "could not be told",
}
"""The kernels that may differ, with words of their doubts."""


pytestmark = pytest.mark.usefixtures("simulation")


def test_they_agree_or_report_a_doubt_and_cover_the_table():
    outcomes = {x.name: x for x in replay([*RECORDING["kernels"]], RECORDING)}
    assert {name: x.differing for name, x in outcomes.items() if x.differing and name not in DOUBTS} == {}
    assert {name for name, x in outcomes.items() if x.doubts} == {*DOUBTS}
    assert [name for name, words in DOUBTS.items() if words not in " ".join(outcomes[name].doubts)] == []
    used = [definition_of(opcode) for opcode in {y for x in outcomes.values() for y in x.opcodes}]
    unused = [definition.name for definition in DEFINITIONS if definition not in used]
    assert [name for name in unused if not name.startswith("doubt.")] == []


@pytest.mark.filterwarnings("error::zeroulp.UncertainBitsWarning")
def test_a_nan_is_in_doubt_only_in_a_launch_that_meets_one():
    w = written("fusing_20746")
    kernel, special = zeroulp.cuda_kernel(module_text([w]), w.name), np.frombuffer(w.input, np.uint8)
    kernel(w.blocks, w.block_size, (np.zeros_like(special), np.zeros(len(w.output), np.uint8)))
    with pytest.raises(zeroulp.UncertainBitsWarning, match="payload of a NaN"):
        kernel(w.blocks, w.block_size, (special, np.zeros(len(w.output), np.uint8)))
