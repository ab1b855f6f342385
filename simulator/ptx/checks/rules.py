"""The rule of each instruction for the checks, and the statements that they add to a kernel."""

from collections.abc import Iterator, Sequence
from functools import partial

from zeroulp.simulator.ptx.checks import asynchronous, barriers, loads, shuffles
from zeroulp.simulator.ptx.checks.flags import has_shared_flags, is_volatile_shared
from zeroulp.simulator.ptx.instructions.table import definition_of
from zeroulp.simulator.ptx.instruments import WATCH, Rule, Rules
from zeroulp.simulator.ptx.syntax import LABEL, Operand, Statement

_PASSED, _CLUSTER_PASSED = f"{WATCH}passed", f"{WATCH}cluster_passed"
_CHECKING_ATOMICS = {"cas", "min", "max"}

_BY_NAME: dict[str, Rule] = {
    _PASSED: barriers.block_barrier_passed,
    _CLUSTER_PASSED: barriers.cluster_barrier_passed,
    "atom": partial(loads.atomic_rule, True),
    "red": partial(loads.atomic_rule, False),
    "ldmatrix": partial(loads.fragment_rule, True),
    "stmatrix": partial(loads.fragment_rule, False),
    "shfl": shuffles.shuffle_rule,
    "exit": barriers.exit_rule,
    **dict.fromkeys(("bra", "brx.idx"), barriers.branch_rule),
    "bar.warp.sync": barriers.warp_barrier,
    **dict.fromkeys(("mbarrier.arrive", "mbarrier.arrive_drop"), partial(barriers.mbarrier_arrival, 1)),
    "mbarrier.complete_tx": partial(barriers.mbarrier_arrival, 0),
    **dict.fromkeys(("mbarrier.test_wait", "mbarrier.try_wait"), barriers.mbarrier_wait),
    "cp.async.mbarrier.arrive": barriers.arrival_after_copies,
    "cp.async": asynchronous.copy_rule,
    **dict.fromkeys(("cp.async.wait_group", "cp.async.wait_all"), asynchronous.copy_wait),
    "cp.async.bulk": partial(asynchronous.run_rule, False),
    "cp.reduce.async.bulk": partial(asynchronous.run_rule, True),
    "cp.async.bulk.tensor": partial(asynchronous.box_rule, False),
    "cp.reduce.async.bulk.tensor": partial(asynchronous.box_rule, True),
    "cp.async.bulk.wait_group": asynchronous.bulk_wait,
    "st.async": partial(asynchronous.remote_store, False),
    "red.async": partial(asynchronous.remote_store, True),
    "wgmma.mma_async": asynchronous.product_rule,
    "wgmma.touch": asynchronous.product_touch,
    "wgmma.wait_group": asynchronous.product_wait,
}


class _AsStrong(Statement):
    """A plain load or store that serves as an atomic one."""


class _AsPlain(Statement):
    """A volatile load or store of data, as in a sum within a warp."""


_SERVES_AS = {Statement: None, _AsStrong: True, _AsPlain: False}
_LOADS = {kind: partial(loads.load_rule, as_strong) for kind, as_strong in _SERVES_AS.items()}
_STORES = {kind: partial(loads.store_rule, as_strong) for kind, as_strong in _SERVES_AS.items()}


def _name(statement: Statement) -> str:
    is_own = statement.opcode == LABEL or statement.opcode.startswith(WATCH)
    return statement.opcode if is_own else definition_of(statement.opcode).name


def _is_gpu_fence(statement: Statement) -> bool:
    return _name(statement) in ("fence", "membar") and not {*statement.parts} & {"proxy", "cta", "cluster"}


def _rule_for(statement: Statement) -> Rule | None:
    name, parts = _name(statement), statement.parts
    if name in ("ld", "ldu"):
        return None if any(x.startswith(("param", "const")) for x in parts) else _LOADS[type(statement)]
    if name == "st":
        return _STORES[type(statement)]
    if name in ("bar", "barrier"):
        return barriers.block_reduction if "red" in parts else barriers.block_barrier
    if name == "barrier.cluster":
        return barriers.cluster_arrival if "arrive" in parts else None
    return loads.fence_rule if _is_gpu_fence(statement) else _BY_NAME.get(name)


def _rewritten(statements: Sequence[Statement]) -> Iterator[Statement]:
    checked_at: dict[Operand, int] = {
        x.operands[x.parts[0] == "atom"]: index
        for index, x in enumerate(statements)
        if _name(x) in ("atom", "red") and {*x.parts} & _CHECKING_ATOMICS
    }
    follows_fence = False
    has_volatile_data = any(map(is_volatile_shared, statements)) and not has_shared_flags(statements)
    for index, statement in enumerate(statements):
        name, parts = _name(statement), statement.parts
        is_word = parts[-1] in ("b32", "u32", "s32") and not {*parts} & {"v2", "v4", "shared", "local"}
        peeks = name == "ld" and checked_at.get(statement.operands[1], 0) > index
        if peeks or (name == "st" and follows_fence and is_word):
            statement = _AsStrong(*statement)
        elif has_volatile_data and is_volatile_shared(statement):
            statement = _AsPlain(*statement)
        follows_fence = _is_gpu_fence(statement) or (
            follows_fence and name not in ("ld", "st", "atom", "red")
        )
        yield statement
        if name in ("bar", "barrier") and "sync" in parts:
            yield statement._replace(opcode=_PASSED, operands=statement.operands[:1])
        elif name == "barrier.cluster" and "wait" in parts:
            yield statement._replace(opcode=_CLUSTER_PASSED)


RULES = Rules(lambda statements: [*_rewritten(statements)], _rule_for)
