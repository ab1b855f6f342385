"""What a script needs, or its end with one line and exit code 3."""

import sys

from zeroulp.conformance.bench.timing import cuda_torch
from zeroulp.device.errors import DeviceUnavailable
from zeroulp.device.machine import find_gpu, import_cupy, require_hopper


def _stop(reason):
    print(reason, file=sys.stderr)
    sys.exit(3)


def cupy_on_hopper():
    try:
        require_hopper(find_gpu())
        return import_cupy()
    except DeviceUnavailable as error:
        _stop(error)


def torch_on_gpu():
    return cuda_torch() or _stop(
        "the peer is PyTorch, which is missing or sees no GPU; install a CUDA build of it"
    )
