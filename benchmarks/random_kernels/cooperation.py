"""Memory of every space, atomics, divergence, barriers, and what lanes tell each other."""

import numpy as np

from benchmarks.random_kernels.values import width
from benchmarks.random_kernels.writer import Writer, expand, group

_ALL = 0xFFFFFFFF
_ORDER_FREE = expand("{and,or,xor}.b{32,64}") + expand("{min,max}.{u,s}{32,64}") + expand("add.{u32,s32,u64}")
_ON_ONE = [
    *_ORDER_FREE,
    *expand("{inc,dec}.u32"),
    *expand("add.{f32,f64,noftz.f16,noftz.f16x2,noftz.bf16,noftz.bf16x2}"),
]
ATOMICS = [
    *(f"{name}.{operation}" for name in expand("{atom,red}{,.global,.shared}") for operation in _ON_ONE),
    *expand("atom{,.global,.shared}.{exch.b32,exch.b64,cas.b16,cas.b32,cas.b64}"),
    *expand("{atom,red}.global.add.v{2,4}.f32"),
    *expand("{atom,red}.global.{add,min,max}.noftz.{v2.f16,v8.bf16,v4.f16x2,v2.bf16x2}"),
]
_EXCHANGES = [
    *expand("shfl.sync.{up,down,bfly,idx}.b32"),
    *expand("vote.sync.{all.pred,any.pred,uni.pred,ballot.b32}"),
    *expand("match.{any,all}.sync.b{32,64}"),
    *expand("redux.sync.{add,min,max}.{u,s}32"),
    *expand("redux.sync.{and,or,xor}.b32"),
    "elect.sync",
]
_SPECIAL_REGISTERS = [
    *expand("%{tid,ntid,ctaid,nctaid,clusterid,nclusterid,cluster_ctaid,cluster_nctaid}.{x,y,z}"),
    *expand("%lanemask_{eq,lt,le,ge,gt}"),
    *expand("%{laneid,cluster_ctarank,cluster_nctarank,dynamic_smem_size}"),
]


def _vector(registers: list[str]) -> str:
    return registers[0] if len(registers) == 1 else group(registers)


def _atomic(w: Writer, opcode: str) -> None:
    """Each thread has a cell of its own, so that the old value and a float sum are known."""
    parts = opcode.split(".")
    type, count = parts[-1], int(parts[-2][1:]) if parts[-2].startswith("v") else 1
    size, first = count * width(type) // 8, w.draw(type, count * w.threads)
    is_shared = "shared" in parts or ("global" not in parts and w.chance(0.5))
    if is_shared:
        shared = w.shared_copy(first[: count * w.block_size])
        cell = w.offset(shared, "%t", size)
        if "shared" not in parts:
            cell = w.value("b64", "cvta.shared.u64", w.value("b64", "cvt.u64.u32", cell))
    else:
        cell = f"{w.offset('%out', '%n', size)}+{w.add_row(opcode, first)}"
    operands = [_vector([w.load(type) for _ in range(count)]) for _ in range(2 if "cas" in parts else 1)]
    olds = [w.register(type) for _ in range(count if parts[0] == "atom" else 0)]
    order = w.pick("{,.relaxed.gpu,.release.cta,.relaxed.sys}")
    w.emit(f"{parts[0]}{order}.{'.'.join(parts[1:])}", *olds and [_vector(olds)], f"[{cell}]", *operands)
    for old in olds:
        w.keep(f"{opcode}, old", type, old)
    if is_shared:
        w.keep_shared(f"{opcode}, shared", shared, size * w.block_size, first.itemsize)


def _contended(w: Writer) -> None:
    operation = w.pick(_ORDER_FREE)
    type = operation.partition(".")[2]
    first, index = w.draw(type, 32), w.value("b32", "and.b32", w.load("b32"), 31)
    shared, start = w.shared_copy(first), w.add_row(f"contended {operation}", first)
    for space, base, offset in (("shared", shared, 0), ("global", "%out", start)):
        operands = f"[{w.offset(base, index, first.itemsize)}+{offset}]", w.load(type)
        w.emit(f"red.{space}.{operation}", *operands)
        w.value(type, f"atom.{space}.{operation}", *operands[:1], w.load(type))
    w.keep_shared(f"contended {operation}, shared", shared, first.nbytes)


def _exchange(w: Writer, opcode: str) -> None:
    """Among all lanes, or those of a mask. A shuffle needs all, as it must read one that takes part."""
    name, type = opcode.partition(".")[0], opcode.rpartition(".")[2]
    members = _ALL if name == "shfl" or w.chance(0.4) else w.rng.getrandbits(32) | 1 << w.rng.randrange(32)
    own = w.value("b32", "and.b32", w.value("b32", "mov.u32", "%lanemask_eq"), members)
    results = [("pred" if type == "pred" else "b32", w.register("pred" if type == "pred" else "b32"))]
    if name in ("shfl", "elect") or "match.all" in opcode:
        results.append(("pred", w.register("pred")))
    if name == "shfl":
        segment = 32 - w.pick([2, 8, 16, 32]) << 8 | w.pick([0, 31, w.rng.randrange(32)])
        operands = [w.load("b32"), w.pick([w.load("b32"), w.rng.randrange(32)]), segment]
    elif name == "vote":
        operands = [w.pick("{,!}") + w.compare("lt", "%n", w.rng.randrange(w.threads))]
    elif name == "match":
        few = w.draw(type, 3)[np.arange(w.threads) // w.pick([1, 5, 48]) % 3]
        operands = [w.load(type, few)]
    else:
        operands = [w.load(type)] if name == "redux" else []
    with w.only_if(w.compare("ne", own, 0)):
        w.emit(opcode, "|".join(x for _, x in results), *operands, members)
        for result in results:
            w.keep(opcode, *result)


def _memory(w: Writer) -> None:
    """Stores at random places in a thread's own 64 bytes, then loads of other types."""
    space = w.pick("{local,shared,global}")
    if space == "local":
        base = w.variable("local", 64)
    elif space == "shared":
        base = w.value("b64", "cvt.u64.u32", w.offset(w.variable("shared", 64 * w.block_size), "%t", 64))
    else:
        start = w.add_row("memory", np.zeros(16 * w.threads, np.uint32))
        base = w.value("b64", "add.u64", w.offset("%out", "%n", 64), start)
    generic = w.value("b64", f"cvta.{space}.u64", base)
    w.keep("isspacep", "pred", w.value("pred", w.pick("isspacep.{local,shared,global}"), generic))
    base = w.pick([base, w.value("b64", f"cvta.to.{space}.u64", generic)])
    for offset in range(0, 64, 8):
        w.emit(f"st.{space}.b64", f"[{base}+{offset}]", w.load("b64"))
    for name in ("st", "st", "ld", "ld", "ld"):
        type = w.pick("{u8,s8,u16,s16,b32,s32,f32,u64,f64}")
        count = w.pick([1, 2] if width(type) == 64 else [1, 2, 4])
        place = w.value("b32", "and.b32", w.load("b32"), 63 & -count * width(type) // 8)
        named, start = w.pick([(f".{space}", base), ("", generic)])
        order = w.pick("{,,.volatile,.relaxed.cta}") if space != "local" else ""
        opcode = f"{name}{order}{named}{f'.v{count}' if count > 1 else ''}.{type}"
        held = w.pick([type, "b32" if width(type) < 32 else "b64"]) if type[0] in "us" else type
        registers = [w.load(held) if name == "st" else w.register(held) for _ in range(count)]
        operands = f"[{w.offset(start, place)}]", _vector(registers)
        w.emit(opcode, *(operands if name == "st" else reversed(operands)))
        for x in registers if name == "ld" else ():
            w.keep(opcode, held, x)


def _tables(w: Writer) -> None:
    space, name, type = w.pick("{const,global}"), w.unique(f"{w.name}_table"), w.pick("u{16,32,64}")
    w.globals.append(f".{space} .align 8 .{type} {name}[16] = {group([*map(str, w.draw(type, 16))])};")
    index = w.value("b32", "and.b32", w.load("b32"), 15)
    address = w.offset(w.value("b64", "mov.u64", name), index, width(type) // 8)
    w.keep(f"ld.{space}", type, w.value(type, f"ld.{space}.{type}", f"[{address}]"))
    start = w.add_input(w.draw("b32", 4))
    opcode = w.pick("{ldu.global,ld.global.nc,ld.global.cg,ld.global.L1::evict_last,ld.acquire.gpu}.b32")
    w.keep(opcode, "b32", w.value("b32", opcode, f"[%in+{start}]"))


def _divergence(w: Writer) -> None:
    """A loop of each thread's own length, round a jump through a table."""
    x, left = w.load("b32"), w.value("b32", "and.b32", w.load("b32"), 7)
    arms, table, join = [w.unique("L") for _ in range(4)], w.unique("L"), w.unique("L")
    w.emit(f"{table}: .branchtargets", *arms)
    start = w.label()
    w.emit("brx.idx", w.value("b32", "and.b32", x, 3), table)
    for arm in arms:
        w.label(arm)
        w.emit("mad.lo.u32", x, x, w.rng.getrandbits(32) | 1, left)
        w.emit("shf.r.wrap.b32", x, x, x, w.rng.randrange(32))
        w.emit(f"@{w.compare('lt', x, w.rng.getrandbits(32))} bra", join)
    w.label(join)
    w.emit("sub.u32", left, left, 1)
    w.emit(f"@{w.compare('lt', left, 8)} bra", start)
    w.emit("bar.warp.sync", _ALL)
    w.keep("brx.idx", "b32", w.value("b32", "shfl.sync.bfly.b32", x, 1, 31, _ALL))


def _barriers(w: Writer) -> None:
    """The first half of a block hands values to the second, and then all vote."""
    half, shared = w.block_size // 2, w.variable("shared", 2 * w.block_size)
    cell = f"[{w.offset(shared, w.value('b32', 'and.b32', '%t', half - 1), 4)}]"
    name, number, x = w.pick("{bar,barrier,barrier.cta}"), w.rng.randint(1, 15), w.load("b32")
    w.emit("barrier.sync", 0)
    with w.only_if(w.compare("lt", "%t", half)):
        w.emit("st.shared.b32", cell, x)
        w.emit(f"{name}.arrive", number, w.block_size)
    with w.only_if(w.compare("ge", "%t", half)):
        w.emit(f"{name}.sync", number, w.block_size)
        w.keep(f"{name}.arrive", "b32", w.value("b32", "ld.shared.b32", cell))
    for operation, type in (("popc", "u32"), ("and", "pred"), ("or", "pred")):
        vote = w.pick("{,!}") + w.compare("lt", "%n", w.rng.randrange(w.threads))
        w.keep(f"{name}.red.{operation}", type, w.value(type, f"{name}.red.{operation}.{type}", 0, vote))


def _hints(w: Writer) -> None:
    """Instructions that change no value, and those that end a kernel, under a guard that never holds."""
    start = w.add_input(np.zeros(w.threads, np.uint32))
    never, zeros = w.compare("ne", w.load("b32", np.zeros(w.threads, np.uint32)), 0), f"[%in+{start}]"
    policy = w.value("b64", "createpolicy.fractional.L2::evict_last.b64", 1.0)
    address = f"[%in4+{w.add_input(w.draw('b32'))}]"
    w.keep("L2::cache_hint", "b32", w.value("b32", "ld.global.L2::cache_hint.b32", address, policy))
    for line in (
        f"prefetch.global.L2 {zeros}",
        f"prefetchu.L1 {zeros}",
        f"applypriority.global.L2::evict_normal {zeros}, 128",
        f"cp.async.bulk.prefetch.L2.global {zeros}, 16",
        w.pick("fence.{sc,acq_rel}.{cta,gpu}"),
        w.pick("membar.{cta,gl}"),
        w.pick("griddepcontrol.{wait,launch_dependents}"),
        "nanosleep.u32 20",
        "pmevent 1",
        f"@{never} trap",
        f"@{never} brkpt",
    ):
        w.emit(line)
    with w.only_if(never):
        w.lines += ["{", ".param .b64 text;", ".param .b32 number, printed;"]
        w.emit("st.param.b64", "[text]", "%in")
        w.emit("st.param.b32", "[number]", 0)
        w.emit("call.uni (printed), vprintf, (text, text)")
        w.emit("call.uni __assertfail, (text, text, number, text, text)")
        w.lines.append("}")


def cooperation(name: str, seed: int) -> Writer:
    w = Writer(name, seed, 2, 128)
    w.keep("activemask", "b32", w.value("b32", "activemask.b32"))
    for register in w.in_turn(_SPECIAL_REGISTERS, 1):
        w.keep(register, "b32", w.value("b32", "mov.u32", register))
    for opcode in w.in_turn(ATOMICS, 3):
        _atomic(w, opcode)
    for opcode in w.in_turn(_EXCHANGES, 3):
        _exchange(w, opcode)
    for write in w.in_turn([_contended, _memory, _tables, _divergence, _barriers, _hints, _memory], 3):
        write(w)
    w.emit(f"@{w.load('pred')} exit")
    w.emit("barrier.sync", 0)
    w.keep("exit", "b32", "%n")
    return w
