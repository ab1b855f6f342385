"""What an H100 80GB HBM3 says of itself, under the names that PyTorch and Triton use."""

from dataclasses import dataclass

from zeroulp.simulator.ptx.machine import MAX_SHARED_BYTES
from zeroulp.simulator.ptx.special_registers import MULTIPROCESSORS


@dataclass(frozen=True)
class DeviceProperties:
    name: str = "NVIDIA H100 80GB HBM3"
    gcnArchName: str = name
    uuid: str = "simulated"
    major: int = 9
    minor: int = 0
    multi_processor_count: int = MULTIPROCESSORS
    total_memory: int = 85_017_493_504
    L2_cache_size: int = 50 << 20
    warp_size: int = 32
    max_threads_per_block: int = 1024
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65_536
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = MAX_SHARED_BYTES
    shared_memory_per_multiprocessor: int = 228 << 10
    clock_rate: int = 1_980_000
    memory_clock_rate: int = 2_619_000
    memory_bus_width: int = 5120
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


H100 = DeviceProperties()
FOR_TRITON = {
    "max_shared_mem": H100.shared_memory_per_block_optin,
    "max_num_regs": H100.regs_per_multiprocessor,
    "multiprocessor_count": H100.multi_processor_count,
    "warpSize": H100.warp_size,
    "sm_clock_rate": H100.clock_rate,
    "mem_clock_rate": H100.memory_clock_rate,
    "mem_bus_width": H100.memory_bus_width,
}
