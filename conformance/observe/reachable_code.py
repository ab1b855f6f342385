"""The definitions of this package that a function can reach by name, found without importing any.

The result does not depend on which file holds a definition, nor on how it is imported.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

_PACKAGE = "zeroulp"
_ROOT = Path(__file__).absolute().parents[2]


class Symbol(NamedTuple):
    """A name at the top level of a module. With no name, it is the module itself."""

    module: str
    name: str = ""


class Definition(NamedTuple):
    symbol: Symbol
    uses: dict[str, int | str]
    """For each name in it, its place in the list of definitions, or its full name in another package."""


def reachable_from(roots: Iterable[Symbol]) -> list[Definition]:
    """The definitions of the roots, then of every name that they use, and so on."""
    order = list(dict.fromkeys(roots))
    definitions = []
    for symbol in order:  # it grows as we go
        uses: dict[str, int | str] = {}
        for text, target in _names_used(symbol):
            if not _is_ours(target.module):
                uses[text] = ".".join(filter(None, target))
                continue
            if target not in order:
                order.append(target)
            uses[text] = order.index(target)
        definitions.append(Definition(symbol, uses))
    return definitions


def statements_of(symbol: Symbol) -> list[ast.stmt]:
    """Those that set the name, without their imports, annotations and error messages."""
    return _module(symbol.module).statements[symbol.name]


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == _PACKAGE


@cache
def _names_used(symbol: Symbol) -> list[tuple[str, Symbol]]:
    nodes = (node for statement in statements_of(symbol) for node in ast.walk(statement))
    names = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute))
    return [(ast.unparse(x), found) for x in names if (found := _meaning(symbol.module, x)) and found.name]


def _meaning(module: str, node: ast.expr) -> Symbol | None:
    """What a name, or a module's attribute, stands for. None for anything else."""
    match node:
        case ast.Name(name):
            return _resolve(Symbol(module, name))
        case ast.Attribute(owner, name) if (found := _meaning(module, owner)) and not found.name:
            return _resolve(Symbol(found.module, name))
    return None


def _resolve(symbol: Symbol) -> Symbol | None:
    """Follow imports to where a name is defined."""
    if not symbol.name or not _is_ours(symbol.module):
        return symbol
    module = _module(symbol.module)
    if symbol.name in module.statements:
        return symbol
    if module.imports.get(symbol.name, symbol) != symbol:
        return _resolve(module.imports[symbol.name])
    submodule = f"{symbol.module}.{symbol.name}"
    return Symbol(submodule) if _is_module(submodule) else None


@cache
def _is_module(name: str) -> bool:
    return _file_of(name).exists()


@dataclass(frozen=True)
class _Module:
    statements: dict[str, list[ast.stmt]]
    imports: dict[str, Symbol]


def _file_of(module: str) -> Path:
    path = _ROOT.joinpath(*module.split(".")[1:])
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def _module(name: str) -> _Module:
    tree = ast.parse(_file_of(name).read_bytes())
    imports: dict[str, Symbol] = {}
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(str(source), aliases):
                imports |= {alias.asname or alias.name: Symbol(source, alias.name) for alias in aliases}
            case ast.Import(aliases):
                for alias in aliases:
                    source = alias.name if alias.asname else alias.name.partition(".")[0]
                    imports[alias.asname or source] = Symbol(source)
    statements = defaultdict(list)
    _WithoutIdleCode().visit(tree)
    for statement in tree.body:
        for defined in _names_set_by(statement):
            statements[defined].append(statement)
    return _Module(dict(statements), imports)


def _names_set_by(statement: ast.stmt) -> set[str]:
    """A statement that assigns to no name, such as `TABLE[0] = x`, may change any that it mentions."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


class _WithoutIdleCode(ast.NodeTransformer):
    """Drops what cannot change an output, so that the names in it reach nothing."""

    def visit(self, node: ast.AST) -> ast.AST | None:
        match node:
            case ast.Import() | ast.ImportFrom():
                return None
            case ast.Raise():
                return ast.Raise()
            case ast.arg() | ast.AnnAssign():
                vars(node)["annotation"] = None
            case ast.FunctionDef():
                node.returns = None
        return self.generic_visit(node)
