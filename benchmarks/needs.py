"""What a script needs, or its end with one line and exit code 3."""

import sys

from zeroulp.conformance.bench.timing import cuda_torch, hopper_cupy
from zeroulp.device.errors import DeviceUnavailable


def _stop(reason):
    print(reason, file=sys.stderr)
    sys.exit(3)


def cupy_on_hopper():
    try:
        return hopper_cupy()
    except DeviceUnavailable as error:
        _stop(error)


def torch_on_gpu():
    return cuda_torch() or _stop(
        "the peer is PyTorch, which is missing or sees no GPU; install a CUDA build of it"
    )
