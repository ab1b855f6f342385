"""Every form of the instructions that a thread executes alone: one at a time, and in chains."""

import re
from collections.abc import Callable, Iterator

from benchmarks.random_kernels.values import width
from benchmarks.random_kernels.writer import Writer, expand

_INTEGERS, _WIDE, _BITS = "{u,s}{16,32,64}", "{u,s}{32,64}", "b{16,32,64}"
_MODE, _FTZ, _SAT = "{.rn,.rz,.rm,.rp}", "{,.ftz}", "{,.sat}"
_ANY_MODE, _NAN = "{,.rn,.rz,.rm,.rp}", "{,.NaN}{,.xorsign.abs}"
_F16, _BF16 = "f16{,x2}", "bf16{,x2}"
_ORDERS, _UNORDERED = "{eq,ne,lt,le,gt,ge}", "{eq,ne,lt,le,gt,ge,equ,neu,ltu,leu,gtu,geu,num,nan}"

_PATTERNS = {
    "=T, T": [
        "{abs,neg}.s{16,32,64}",
        f"{{not,cnot}}.{_BITS}",
        "brev.b{32,64}",
        "{not,mov}.pred",
        "mov.{b16,u32,s64,f32,f64}",
        f"{{abs,neg}}{{{'.ftz.f32,.f32,.f64,.ftz.f16,.f16,.ftz.f16x2,.f16x2,.bf16,.bf16x2'}}}",
        f"{{rcp,sqrt}}{_MODE}{{.f32,.ftz.f32,.f64}}",
        f"{{rcp,sqrt,rsqrt,ex2,lg2,sin,cos}}.approx{_FTZ}.f32",
        "{rcp,rsqrt}.approx.ftz.f64",
        "rsqrt.approx.f64",
        "tanh.approx.{f32,f16,f16x2,bf16,bf16x2}",
        "ex2.approx{.f16,.ftz.bf16}{,x2}",
    ],
    "=T, T, T": [
        f"{{add,sub,div,rem,min,max,mul.lo,mul.hi}}.{_INTEGERS}",
        "{add,min,max}.{u,s}16x2",
        "{add,sub}.sat.s32",
        "{min,max}.relu.{s32,s16x2}",
        "mul24.{lo,hi}.{u,s}32",
        "{and,or,xor}.{pred,b16,b32,b64}",
        "bmsk.{clamp,wrap}.b32",
        f"{{add,sub,mul}}{_ANY_MODE}{_FTZ}{_SAT}.f32",
        f"{{add,sub,mul}}{_ANY_MODE}.f64",
        f"{{add,sub,mul}}{{,.rn}}{_FTZ}{_SAT}.{_F16}",
        f"{{add,sub,mul}}{{,.rn}}.{_BF16}",
        f"div{_MODE}{{.f32,.ftz.f32,.f64}}",
        f"div.{{approx,full}}{_FTZ}.f32",
        f"{{min,max}}{_FTZ}{_NAN}.{{f32,f16,f16x2}}",
        f"{{min,max}}{_NAN}.{_BF16}",
        "{min,max,copysign}.f64",
        "copysign.f32",
    ],
    "=T, T, T, T": [
        f"{{mad.lo,mad.hi,sad}}.{_INTEGERS}",
        "mad24.{lo,hi}.{u,s}32",
        "{mad,mad24}.hi.sat.s32",
        "shf.{l,r}.{clamp,wrap}.b32",
        "prmt.b32{,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16}",
        f"{{fma,mad}}{_MODE}{_FTZ}{_SAT}.f32",
        f"{{fma,mad}}{_MODE}.f64",
        f"fma.rn{_FTZ}{{,.sat,.relu}}.{_F16}",
        f"fma.rn{{,.relu}}.{_BF16}",
    ],
    "=W, T, T": ["mul.wide.{u,s}{16,32}"],
    "=W, T, T, W": ["mad.wide.{u,s}{16,32}"],
    "=s32, D, T, s32": ["{dp4a,dp2a.lo,dp2a.hi}.{u,s}32.{u,s}32"],
    "=u32, T": ["{popc,clz}.b{32,64}", f"bfind{{,.shiftamt}}.{_WIDE}"],
    "=T, T, u32": [f"{{shl,shr}}.{_BITS}", f"shr.{_INTEGERS}", "szext.{clamp,wrap}.{u,s}32"],
    "=T, T, byte, byte": [f"bfe.{_WIDE}"],
    "=T, T, T, byte, byte": ["bfi.b{32,64}"],
    "=T, T, T, T, table": ["lop3.b32"],
    "=T|=pred, T, T, T, table, pred": ["lop3.{and,or}.b32"],
    "=pred, T": ["testp.{finite,infinite,number,notanumber,normal,subnormal}.f{32,64}"],
    "=pred|=pred, T, T": [
        f"setp.{_ORDERS}.{_INTEGERS}",
        "setp.{lo,ls,hi,hs}.u{16,32,64}",
        f"setp.{{eq,ne}}.{_BITS}",
        f"setp.{_UNORDERED}{{.f32,.ftz.f32,.f64,.f16x2,.ftz.f16x2,.bf16x2}}",
    ],
    "=pred, T, T": [f"setp.{_UNORDERED}{{.f16,.ftz.f16,.bf16}}"],
    "=pred|=pred, T, T, !pred": ["setp.lt.{and,or,xor}.{s32,f32,f64,f16x2}"],
    "=D, T, T": [
        "set.{lt,eq}.{u32,s32,f32,f16,bf16}.{u16,s32,u64,f32,f64}",
        "set.{le,neu}.ftz.{u32,f32,f16}.f32",
        "set.{gt,equ}.{u16,s32,f16}.f16",
        "set.{gt,equ}.{u16,s32}.bf16",
        "set.{ge,ltu}{,.ftz}.{u32,f16x2}.f16x2",
        "set.{ge,ltu}.{s32,bf16x2}.bf16x2",
        "cvt.{rn,rz}{,.relu}{,.satfinite}.{f16x2,bf16x2}.f32",
        "cvt.rn.satfinite{,.relu}.{e4m3x2,e5m2x2}.f32",
    ],
    "=D, T, T, pred": ["set.gt.{and,or,xor}.{u32,f32}.{s32,f32}"],
    "=T, T, T, pred": ["selp.{b16,u32,s64,f32,f64}"],
    "=D, D, D, T": ["slct.{b16,u32,f32,f64}.{s32,f32}", "slct.ftz.{b32,u64}.f32"],
    "=T, {b16, b16}": ["mov.b32"],
    "{=b16, =b16}, T": ["mov.b32"],
    "=T, {b32, b32}": ["mov.b64"],
    "{=b32, =b32}, T": ["mov.b64"],
    "=T, {b16, b16, b16, b16}": ["mov.b64"],
    "{=b16, =b16, =b16, =b16}, T": ["mov.b64"],
    "=D, T": [
        "cvt.{rn,rz}{.relu,.satfinite,.relu.satfinite}.{f16,bf16}.f32",
        "cvt.rn.satfinite{,.relu}.{e4m3x2,e5m2x2}.f16x2",
        "cvt.rn{,.relu}.f16x2.{e4m3x2,e5m2x2}",
        "cvt{.rna,.rna.satfinite,.rn,.rz,.rn.relu,.rz.relu}.tf32.f32",
    ],
    "=b32, s32, s32": ["cvt.pack.sat.{u,s}16.s32"],
    "=b32, s32, s32, b32": ["cvt.pack.sat.{u,s}{2,4,8}.s32.b32"],
}
"""By their operands. `=` marks a result. T is the last type, D the one before, and W is T made wide."""
_TYPE = re.compile(r"pred|[bus]\d+(x2)?|(b?f16|e4m3|e5m2)(x2)?|t?f32|f64")
_OPERAND = re.compile(r"(=?)(\w+)")

Form = tuple[tuple[str, str], ...]
"""Opcodes with their operands: one, or a chain of carries."""


def _holds(target: str, source: str) -> bool:
    """Whether every integer of one type is one of the other."""
    if target[0] == source[0]:
        return width(target) >= width(source)
    return target[0] == "s" and width(target) > width(source)


def _conversions() -> Iterator[str]:
    integers, floats = expand("{u,s}{8,16,32,64}"), ["f16", "bf16", "f32", "f64"]
    for target in integers + floats:
        for source in integers + floats:
            types = {target, source}
            ftz, sat = _FTZ if "f32" in types else "", "" if "bf16" in types else _SAT
            if "bf16" in types and types & {"u8", "s8"}:
                continue
            if types <= {*integers}:
                modes, sat = "", "" if _holds(target, source) else _SAT
            elif target in integers:
                modes, sat = "{.rni,.rzi,.rmi,.rpi}", ""
            elif source in integers:
                modes, ftz, sat = _MODE, "", sat if source == "s32" else ""
            elif target == source:
                modes = "{,.rni,.rzi,.rmi,.rpi}"
            else:
                modes = "" if width(target) > width(source) else _MODE
            yield from expand(f"cvt{modes}{ftz}{sat}.{target}.{source}")


def _carries() -> Iterator[Form]:
    """Sums and differences also meet, which shows what the flag holds after a subtraction."""
    for type in expand(_WIDE):
        for steps in expand("{add.cc,sub.cc,mad.lo.cc,mad.hi.cc} {addc.cc,subc.cc,madc.hi.cc}"):
            last = {"a": "addc", "s": "subc", "m": "madc.lo"}[steps[0]]
            yield tuple(
                (f"{name}.{type}", "=T, T, T, T" if name.startswith("mad") else "=T, T, T")
                for name in (*steps.split(), last)
            )


FORMS: list[Form] = [
    *(
        ((opcode, operands),)
        for operands, patterns in _PATTERNS.items()
        for pattern in patterns
        for opcode in expand(pattern)
    ),
    *(((opcode, "=D, T"),) for opcode in _conversions()),
    *_carries(),
]
FORMS_A_KERNEL = 12


def _write(w: Writer, form: Form, source: Callable[[str], str]) -> list[tuple[str, str]]:
    """Gives the type and the register of each result."""
    lines, results = [], []

    def operand(types: list[str], is_result: bool, name: str) -> str:
        if name == "table":
            return str(w.rng.randrange(256))
        if name == "byte":  # PTX defines a field's start and length only up to 255
            return w.value("b32", "and.b32", source("u32"), w.pick([31, 63, 255]))
        wide = f"{types[-1][0]}{2 * width(types[-1])}" if name == "W" else name
        type = {"T": types[-1], "D": types[-2:][0]}.get(name, wide)
        if not is_result:
            return source(type)
        results.append((type, w.register(type)))
        return results[-1][1]

    for opcode, operands in form:
        types = [part for part in opcode.split(".") if _TYPE.fullmatch(part)]
        lines.append((opcode, _OPERAND.sub(lambda x, t=types: operand(t, bool(x[1]), x[2]), operands)))
    for line in lines:
        w.emit(*line)
    for type, register in results:
        w.keep(" ".join(opcode for opcode, _ in form), type, register)
    return results


def single_forms(name: str, seed: int) -> Writer:
    """Each form gets fresh inputs."""
    w = Writer(name, seed, 4, 256)
    for form in w.in_turn(FORMS, FORMS_A_KERNEL):
        _write(w, form, w.load)
    return w


def chained_forms(name: str, seed: int) -> Writer:
    """Forms take each other's results, which lets the assembler combine them."""
    w, known = Writer(name, seed, 1, 128), list[tuple[str, str]]()
    by_name: dict[str, list[Form]] = {}
    for form in FORMS:
        by_name.setdefault(form[0][0].partition(".")[0], []).append(form)

    def source(type: str) -> str:
        fitting = [
            x for own, x in known if own == type or ({own[0], type[0]} <= {*"bus"} and own[1:] == type[1:])
        ]
        return w.pick(fitting[-3:]) if fitting and w.chance(0.7) else w.load(type)

    for _ in range(30):
        known += _write(w, w.pick(by_name[w.pick([*by_name, "cvt", "cvt", "cvt"])]), source)
    return w
