from pathlib import Path

import numpy as np
import pytest

import zeroulp
from benchmarks import store_order

RECORDED = Path(__file__).parents[2] / "data" / "store_order.npz"


@pytest.mark.parametrize("space", store_order.SPACES)
@pytest.mark.parametrize("size", store_order.STORES)
def test_the_lane_that_stays_is_an_h100s(simulation, same_bits, space, size):
    with np.load(RECORDED) as recorded, zeroulp.simulate(checks=False):  # PTX calls it a race
        assert "H100" in str(recorded["gpu"])
        same_bits(store_order.stayed(zeroulp.cuda_kernel, np, space, size), recorded[f"{space}{size}"])
