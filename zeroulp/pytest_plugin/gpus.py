"""Giving each worker of pytest-xdist a GPU of its own."""

import ctypes
import os
import re
import subprocess
import sys
from itertools import takewhile

_NOT_INITIALISED = 3


def cuda_has_started() -> bool:
    """It loads the driver itself: `zeroulp.device` would import NumPy before a conftest.py can set it up."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALISED)


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. It does not start CUDA, which reads that variable only once."""
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        listed = (name.strip() for name in setting.split(","))
        return list(takewhile(lambda name: name and not name.startswith("-"), listed))
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    names = []
    for number, card in re.findall(r"^GPU (\d+):(.*(?:\n[ \t].*)*)", listing, re.MULTILINE):
        # A MIG instance has only its UUID. A whole card goes by number, since libraries call int() on it.
        names += re.findall(r"UUID: (MIG-[^)]+)", card) or [number]
    return names


def take_own_gpu() -> bool:
    """In an xdist worker, hide all GPUs but one. False if it is too late for that."""
    worker = re.fullmatch(r"gw(\d+)", os.environ.get("PYTEST_XDIST_WORKER", ""))
    if worker and len(gpus := visible_gpus()) > 1:
        if cuda_has_started():
            return False
        if "CUDA_VISIBLE_DEVICES" not in os.environ:  # the numbers are nvidia-smi's, which counts by bus
            os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[int(worker[1]) % len(gpus)]
    return True
