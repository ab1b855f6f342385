"""A user's Python file as statements: what each defines, uses and imports, and which of them a name needs."""

import ast
import copy
import hashlib
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from zeroulp.conformance.observe.digests import python_form
from zeroulp.simulator.errors import InputError

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_IMPORTERS = ("import_module", "importorskip", "__import__")
_NEVER_TRUE = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")


@dataclass(frozen=True)
class Import:
    module: str
    level: int = 0
    name: str = ""
    """What `from module import name` takes."""


def _walk(node: ast.AST, into_definitions: bool = True) -> Iterator[ast.AST]:
    """Yield the nodes below one, but for docstrings, messages, and branches that an import never takes."""
    yield node
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    match node:
        case ast.If(test) if ast.unparse(test) in _NEVER_TRUE:
            children = node.orelse
        case ast.Raise() | ast.Expr(ast.Constant()):
            return
    if into_definitions or not isinstance(node, _Definition):
        for child in children:
            yield from _walk(child, into_definitions)


def _changed_object(node: ast.AST) -> ast.AST | None:
    """Give x for `x.y = z`, `x[y] = z`, and a call `x.y(z)` whose result is dropped."""
    match node:
        case ast.Expr(ast.Call() as x) | (
            ast.Attribute(x, ctx=ast.Store()) | ast.Subscript(x, ctx=ast.Store())
        ):
            while isinstance(x, ast.Attribute | ast.Subscript | ast.Call):
                x = x.func if isinstance(x, ast.Call) else x.value
            return x
    return None


class Statement:
    """A statement at a module's top level. An import of several names is one statement for each."""

    def __init__(self, node: ast.stmt) -> None:
        self.node = node
        first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
        self.lines = range(first, (node.end_lineno or first) + 1)
        self.is_definition = isinstance(node, _Definition)
        self.has_effect = False
        """Whether it may change something outside its module."""
        self.defines: set[str] = set()
        for x in _walk(node, into_definitions=False):
            if changed := _changed_object(x):
                self.has_effect = True
                self.defines.add(getattr(changed, "id", ""))
            elif isinstance(x, _Definition):
                self.defines.add(x.name)
            elif isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store):
                self.defines.add(x.id)
            elif isinstance(x, ast.alias):
                self.defines.add(x.asname or x.name.partition(".")[0])

    @cached_property
    def variables(self) -> set[str]:
        return {x.id for x in _walk(self.node) if isinstance(x, ast.Name)}

    @cached_property
    def texts(self) -> set[str]:
        return {x.value for x in _walk(self.node) if isinstance(x, ast.Constant) and isinstance(x.value, str)}

    @cached_property
    def words(self) -> set[str]:
        """All by which it may refer to a definition, in any module."""
        attributes = {x.attr for x in _walk(self.node) if isinstance(x, ast.Attribute)}
        return self.variables | attributes | self.texts | {x.name for x in self.imports}

    @cached_property
    def imports(self) -> list[Import]:
        found = []
        for node in _walk(self.node):
            match node:
                case ast.Import(aliases):
                    found += [Import(alias.name) for alias in aliases]
                case ast.ImportFrom(module, aliases, level):
                    found += [Import(module or "", level, alias.name) for alias in aliases]
                case ast.Call(ast.Name(callee) | ast.Attribute(attr=callee), [ast.Constant(str(name)), *_]):
                    if callee in _IMPORTERS:
                        found.append(Import(name.lstrip("."), len(name) - len(name.lstrip("."))))
        return found

    @cached_property
    def operator_spaces(self) -> set[str]:
        """The x of each `torch.ops.x.y`."""
        found = set()
        for node in _walk(self.node):
            match node:
                case ast.Attribute(ast.Attribute(ast.Attribute(ast.Name("torch"), "ops"), space)):
                    found.add(space)
        return found


def read_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read the source {path}: {error.strerror}; name one file at a time"
        ) from None


def _parsed(content: bytes) -> ast.Module:
    try:
        return ast.parse(content)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"a source of the kernel is not valid Python: {error}") from None


@lru_cache(4096)
def statements(content: bytes) -> tuple[Statement, ...]:
    nodes: list[ast.stmt] = []
    for node in _parsed(content).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                nodes.append(single := copy.copy(node))
                single.names = [alias]
        else:
            nodes.append(node)
    return tuple(map(Statement, nodes))


def is_test(node: ast.stmt) -> bool:
    return isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name.startswith(("test_", "Test"))


def _without_other_tests(statement: Statement, names: Set[str]) -> Statement:
    if not (isinstance(statement.node, ast.ClassDef) and is_test(statement.node)):
        return statement
    node = copy.copy(statement.node)
    node.body = [x for x in node.body if not is_test(x) or getattr(x, "name", "") in names] or [ast.Pass()]
    return Statement(node)


@lru_cache(4096)
def needed_for(content: bytes, names: frozenset[str], effects: bool) -> tuple[Statement, ...]:
    """Choose the statements that define `names`, those with an effect if asked, and all that they use."""
    candidates = [_without_other_tests(x, names) for x in statements(content)]
    kept = {x for x in candidates if effects and x.has_effect}
    while True:
        needed = names.union(*(x.variables for x in kept))
        if needed:
            needed |= {"*"}
        if not (more := {x for x in candidates if x.defines & needed} - kept):
            return tuple(x for x in candidates if x in kept)
        kept |= more


def code_digest(nodes: Iterable[ast.stmt]) -> str:
    """Digest statements without their comments and layout."""
    tree = ast.Module(list(nodes), [])
    # Triton reads annotations, which `python_form` leaves out.
    tree.body += [ast.Expr(x) for node in ast.walk(tree) if (x := getattr(node, "annotation", None))]
    return hashlib.sha256(python_form(ast.unparse(tree)).encode()).hexdigest()
