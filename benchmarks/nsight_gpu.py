"""The part of `benchmarks.nsight` that needs an H100: it profiles the launches in a folder.

    python benchmarks/nsight_gpu.py FOLDER

It needs only the driver and Nsight Compute, and leaves `profile.ncu-rep` in that folder.
"""

import ctypes
import json
import subprocess
import sys
from pathlib import Path

OF_INSTRUCTIONS = [
    "inst_executed",
    "memory_l1_wavefronts_shared",
    "memory_l1_wavefronts_shared_ideal",
    "memory_l2_theoretical_sectors_global",
    "memory_l2_theoretical_sectors_global_ideal",
]
"""Nsight Compute works these out for each instruction. Those below are the hardware's, for a whole launch."""
OF_LAUNCHES = [
    *(f"l1tex__data_pipe_lsu_wavefronts_mem_shared_op_{x}.sum" for x in ("ld", "st", "atom")),
    *(f"l1tex__t_sectors_pipe_lsu_mem_global_op_{x}.sum" for x in ("ld", "st", "atom", "red")),
]
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


def launch_all(folder: Path) -> None:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with {status}")

    def made(name: str, *arguments: object) -> ctypes.c_void_p:
        call(name, ctypes.byref(result := ctypes.c_void_p()), *arguments)
        return result

    def parameter(is_tensor: bool, content: bytes) -> bytes:
        if not is_tensor:
            return content
        size = ctypes.c_size_t(len(content))
        call("cuMemcpyHtoD_v2", address := made("cuMemAlloc_v2", size), content, size)
        return bytes(address)

    call("cuInit", 0)
    call("cuCtxSetCurrent", made("cuDevicePrimaryCtxRetain", 0))
    for launch in json.loads((folder / "launches.json").read_text()):
        module = made("cuModuleLoadData", (folder / f"{launch['name']}.cubin").read_bytes())
        function, shared = (
            made("cuModuleGetFunction", module, launch["symbol"].encode()),
            launch["shared_bytes"],
        )
        call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
        values = [parameter(is_tensor, bytes.fromhex(text)) for is_tensor, text in launch["arguments"]]
        pointers = (ctypes.c_char_p * len(values))(*values)
        call("cuLaunchKernel", function, *launch["grid"], *launch["block"], shared, None, pointers, None)
        call("cuCtxSynchronize")


def profile(folder: Path) -> None:
    options = "--clock-control", "none", "--metrics", ",".join([*OF_INSTRUCTIONS, *OF_LAUNCHES])
    report = "--force-overwrite", "--export", folder / "profile.ncu-rep"
    subprocess.run(["ncu", *options, *report, sys.executable, __file__, folder, "launch"], check=True)


if __name__ == "__main__":
    (launch_all if sys.argv[2:] else profile)(Path(sys.argv[1]))
