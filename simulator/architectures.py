"""What each GPU's tensor cores do, as data. docs/architectures.md gives the sources."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.formats import F16, F32, Array, Format, type_name

Instruction = Literal["mma", "wgmma", "tcgen05"]
Accumulator = Literal["f32", "f16"]
Kind = Literal["mxf8f6f4", "mxf4"]
Evidence = Literal["measured", "public vectors", "literature"]

NO_FLOOR = F32.min_exponent
"""For the steps in which no term can have a smaller exponent than this."""


@dataclass(frozen=True)
class TensorCore:
    """One step of a matrix instruction."""

    instruction: Instruction
    operands: tuple[str, ...]
    """The formats that A and B may have, in any mix. f32 is read as tf32."""
    accumulator: Format
    """An f32 sum is cut toward zero, and an f16 one is rounded to nearest even."""
    products: int
    aligned_bits: int
    """Fraction bits that each term keeps below the step's largest exponent."""
    kept_bits: int
    """Fraction bits that the sum keeps."""
    floor_exponent: int
    """The least value of that largest exponent."""
    evidence: Evidence
    widened: bool = False
    """The operands become f16 and go through two steps from zero. An ordinary addition then adds c."""
    kind: Kind | None = None
    """For a step with block scales."""
    run: int = 1
    """So many products are added exactly to make one term."""

    @property
    def unwidened(self) -> "TensorCore":
        """Each of the two steps of a widened instruction."""
        return replace(self, operands=("f16",), products=self.products // 2, widened=False)

    @property
    def is_fma(self) -> bool:
        return self.products == 1


CUDA_CORE = TensorCore("mma", ("f32", "f16", "bf16"), F32, 1, 23, 23, NO_FLOOR, "measured")
"""No tensor core, whatever its instruction says: a step is one fused multiply-add in float32."""

_NAME_THE_CODES = "for integer codes, name their formats with a_dtype and b_dtype"
_FP8 = ("e4m3", "e5m2")
_F8F6F4 = (*_FP8, "e2m3", "e3m2", "e2m1")


def _wide_operands(
    instruction: Instruction, products: int, aligned_bits: int, floors: tuple[int, int], evidence: Evidence
) -> tuple[TensorCore, ...]:
    """f16, bf16 and tf32, which share one adder from Ampere on. The floors are for f32 and for f16 sums."""
    return (
        TensorCore(instruction, ("f16",), F32, products, aligned_bits, 23, floors[0], evidence),
        TensorCore(instruction, ("f16",), F16, products, aligned_bits, 10, floors[1], evidence),
        TensorCore(instruction, ("bf16",), F32, products, aligned_bits, 23, floors[0], evidence),
        TensorCore(instruction, ("f32",), F32, products // 2, aligned_bits, 23, floors[0], evidence),
    )


def _widened_fp8(evidence: Evidence) -> tuple[TensorCore, ...]:
    return (
        TensorCore("mma", _FP8, F32, 32, 25, 23, -133, evidence, widened=True),
        TensorCore("mma", _FP8, F16, 32, 25, 10, -21, evidence, widened=True),
    )


def _fifth_generation(instruction: Instruction) -> tuple[TensorCore, ...]:
    return (
        *_wide_operands(instruction, 16, 25, (-133, -21), "literature"),
        TensorCore(instruction, _F8F6F4, F32, 32, 25, 23, -133, "literature"),
        TensorCore(instruction, _F8F6F4, F16, 32, 25, 10, -21, "literature"),
        TensorCore(instruction, ("e2m1",), F32, 64, 35, 23, -139, "literature", kind="mxf4", run=16),
        TensorCore(instruction, _F8F6F4, F32, 32, 25, 23, -133, "literature", kind="mxf8f6f4"),
    )


ARCHITECTURES = {
    "volta": (
        TensorCore("mma", ("f16",), F32, 4, 23, 23, NO_FLOOR, "public vectors"),
        TensorCore("mma", ("f16",), F16, 4, 23, 10, -19, "public vectors"),
    ),
    "turing": (
        TensorCore("mma", ("f16",), F32, 8, 24, 23, NO_FLOOR, "literature"),
        TensorCore("mma", ("f16",), F16, 8, 24, 10, -20, "literature"),
    ),
    "ampere": _wide_operands("mma", 8, 24, (-132, -20), "public vectors"),
    "ada": (
        *_wide_operands("mma", 8, 24, (-132, -20), "public vectors"),
        TensorCore("mma", _FP8, F32, 16, 13, 13, NO_FLOOR, "public vectors"),
        TensorCore("mma", _FP8, F16, 16, 13, 10, -20, "public vectors"),
    ),
    "hopper": (
        *_wide_operands("wgmma", 16, 25, (-133, -21), "measured"),
        TensorCore("wgmma", _FP8, F32, 32, 13, 13, NO_FLOOR, "measured"),
        TensorCore("wgmma", _FP8, F16, 32, 13, 10, -21, "measured"),
        *_wide_operands("mma", 16, 25, (-133, -21), "measured"),
        *_widened_fp8("measured"),
    ),
    "blackwell": (
        *_fifth_generation("tcgen05"),
        *_wide_operands("mma", 16, 25, (-133, -21), "public vectors"),
        *_widened_fp8("public vectors"),
    ),
    "blackwell_rtx": _fifth_generation("mma"),
}
"""Where several rows fit, the first is the one that tuned kernels use, and the default."""

CAPABILITIES = {
    (7, 0): "volta",
    (7, 5): "turing",
    (8, 0): "ampere",
    (8, 6): "ampere",
    (8, 9): "ada",
    (9, 0): "hopper",
    (10, 0): "blackwell",
    (12, 0): "blackwell_rtx",
}
"""Only those for which there is evidence: a card that is missing here is refused."""

_CARDS = {
    "volta": "v100 v100s",
    "turing": "t4 2080",
    "ampere": "a100 a800 a30 a40 a10 a10g a2 a6000 3090",
    "ada": "l4 l40 l40s l20 4090",
    "hopper": "h100 h200 h800 h20 gh200",
    "blackwell": "b100 b200 gb200",
    "blackwell_rtx": "5090",
}
_CAPABILITY = re.compile(r"(?:sm|compute)?_?(\d{1,2})\.?(\d)[af]?")


def find_architecture(spec: object) -> str | None:
    """The architecture that a name, a compute capability or a card stands for, if it is modelled."""
    text = ".".join(map(str, spec)) if isinstance(spec, tuple | list) else str(spec)
    name = re.sub(r"[\s-]+", "_", text.strip().lower())
    if name in ARCHITECTURES:
        return name
    if match := _CAPABILITY.fullmatch(name):
        return CAPABILITIES.get((int(match[1]), int(match[2])))
    words = {word.removeprefix("rtx") for word in name.split("_")}
    named = [arch for arch, cards in _CARDS.items() if words & {*cards.split()}]
    return named[0] if len(named) == 1 else None


def get_architecture(spec: object) -> str:
    """As `find_architecture`, but one that is not modelled is an error."""
    if (arch := find_architecture(spec)) is None:
        raise InputError(f"arch {spec!r:.60} is not modelled; use one of {', '.join(ARCHITECTURES)}")
    return arch


def tensor_core(
    a: Array,
    b: Array,
    arch: str = "hopper",
    instruction: Instruction | None = None,
    accumulator: str = "f32",
    kinds: tuple[Kind | None, ...] = (None,),
) -> TensorCore:
    """The step with which an architecture multiplies these operands. `kinds` are those that would do."""
    arch = get_architecture(arch)
    cores, names = ARCHITECTURES[arch], {type_name(a), type_name(b)}
    if not (by_name := [core for core in cores if instruction in (None, core.instruction)]):
        known = " or ".join(dict.fromkeys(core.instruction for core in cores))
        raise InputError(f"{arch} has no instruction {instruction!r:.60}; use {known}")
    if not (by_kind := [core for core in by_name if core.kind in kinds]):
        raise InputError(
            f"{by_name[0].instruction} on {arch} takes no block scales; "
            "use tcgen05 on blackwell, or mma on blackwell_rtx"
        )
    if not (by_operands := [core for core in by_kind if names <= {*core.operands}]):
        choices = ", or ".join(dict.fromkeys("/".join(core.operands) for core in by_kind))
        codes = a.dtype.kind in "iu" or b.dtype.kind in "iu"
        advice = _NAME_THE_CODES if codes else f"others are not modelled on {arch}"
        raise InputError(f"a is {type_name(a)} and b is {type_name(b)}, but both must be {choices}; {advice}")
    for core in by_operands:
        if core.accumulator.name == accumulator:
            return core
    choices = " or ".join(dict.fromkeys(core.accumulator.name for core in by_operands))
    raise InputError(f"the accumulator is {accumulator}, but for these operands it must be {choices}")
