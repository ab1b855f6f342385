"""The launcher of single `mma.sync` and `wgmma` instructions, for every operand and accumulator type."""

from typing import Any

from zeroulp.device.compiler import Kernel
from zeroulp.device.runtime import launch

ROWS, COLUMNS = 64, 8
_OPERAND_BYTES = {"tf32": 4, "f16": 2, "bf16": 2, "e4m3": 1, "e5m2": 1}


def kernel_for(instruction: str, a: str, b: str, accumulator: str, depth: int) -> Kernel:
    """The types have their PTX names, and `depth` is the instruction's K."""
    size = _OPERAND_BYTES[a]
    defines: dict[str, int | str] = {
        "CFG_WORDS": depth * size // 4,
        "CFG_SUMS": 4 if accumulator == "f32" else 2,
    }
    if instruction == "wgmma":
        name, target = f"wgmma.mma_async.sync.aligned.m64n8k{depth}.{accumulator}.{a}.{b}", "sm_90a"
        defines["CFG_MODIFIERS"] = '"1, 1, 0"' if size == 2 else '"1, 1"'
    else:
        name = f"mma.sync.aligned.m16n8k{depth}.row.col.{accumulator}.{a}.{b}.{accumulator}"
        target = "sm_89" if size == 1 else "sm_75" if (a, depth) == ("f16", 8) else "sm_80"
    return Kernel("probe_steps.cu", "one_step", (("CFG_INSTRUCTION", f'"{name}"'), *defines.items()), target)


def step(kernel: Kernel, a: Any, b: Any, c: Any, d: Any) -> None:
    """a is [problems, ROWS, K], b is [problems, COLUMNS, K], and c and d are [problems, ROWS, COLUMNS]."""
    launch(kernel, (len(a),), 128, (a, b, c, d))
