"""What can be read from CUDA C++ without a compiler: its host functions, and its parameters' names."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

_NO_CODE = re.compile(
    r"""//(?:\\\n|[^\n])* | /\*.*?\*/ | R"(\w*)\(.*?\)\1"
    | "(?:\\.|[^"\\\n])*" | (?<![0-9])'(?:\\.|[^'\\\n])+'""",
    re.DOTALL | re.VERBOSE,
)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_MACRO = re.compile(r"\s*#\s*define\s+(\w+)(.*)", re.DOTALL)
_OPENS_SCOPE = re.compile(r"\s*(?:(?:inline\s+)?namespace[\w\s:]*|extern\s*)")
_FUNCTION = re.compile(r"(?:\s*template\s*<[^{;()]*>)?[^(={]*?\b(\w+)\s*(?:<[^(){};]*>\s*)?\(")
_MAY_BE_DEVICE_CODE = re.compile(r"\b(?:__device__|__global__|__constant__|constexpr|operator)\b")
_WORD = re.compile(r"\w+")


class _Declaration(NamedTuple):
    start: int
    end: int
    host_function: str | None
    """Its name, if it has the looks of one."""


def _blank(text: str) -> str:
    """Of the same length and lines."""
    return re.sub(r"[^\n]", " ", text)


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda found: _blank(found[0]), text)


def _declarations(code: str) -> Iterator[_Declaration]:
    """Those at the top level, or in a namespace."""
    start, depth, head = 0, 0, ""
    for mark in re.finditer(r"[{};]", code):
        if not depth:
            head = code[start : mark.start()]
            if mark[0] == "}" or (mark[0] == "{" and _OPENS_SCOPE.fullmatch(head)):
                start = mark.end()
                continue
        depth += {"{": 1, "}": -1, ";": 0}[mark[0]]
        if not depth:
            function = None if _MAY_BE_DEVICE_CODE.search(head) else _FUNCTION.match(head)
            yield _Declaration(start, mark.end(), function[1] if function else None)
            start = mark.end()


def without_host_functions(source: str, kernel: str, refused_lines: Collection[int]) -> str:
    """The source, blank where a function is that the compiler refused and that no device code can reach."""
    with_directives = _blanked(_NO_CODE, source)
    code = _blanked(_DIRECTIVE, with_directives)
    declarations = list(_declarations(code))
    meanings = [(x.host_function, code[x.start : x.end]) for x in declarations]
    meanings += [(x[1], x[2]) for x in map(_MACRO.match, _DIRECTIVE.findall(with_directives)) if x]
    reached: set[str | None] = {None, *_WORD.findall(kernel)}
    while more := {x for name, text in meanings if name in reached for x in _WORD.findall(text)} - reached:
        reached |= more

    for start, end, name in declarations:
        start += len(code[start:end]) - len(code[start:end].lstrip())
        first, last = (code.count("\n", 0, place) + 1 for place in (start, end))
        if name not in reached and any(first <= line <= last for line in refused_lines):
            source = source[:start] + _directives_alone(source[start:end]) + source[end:]
    return source


def _directives_alone(text: str) -> str:
    kept, code = _blank(text), _blanked(_NO_CODE, text)
    for found in _DIRECTIVE.finditer(code):
        directive = text[found.start() : found.start() + len(found[0].rstrip())]
        kept = kept[: found.start()] + directive + kept[found.start() + len(directive) :]
    return kept


def split_list(text: str) -> list[str]:
    """At the commas that no bracket encloses."""
    items, depth = [""], 0
    for char in text:
        depth += (char in "(<[{") - (char in ")>]}")
        if char == "," and not depth:
            items.append("")
        else:
            items[-1] += char
    return [item.strip() for item in items if item.strip()]


def parameter_names(source: str, kernel: str) -> list[str]:
    """Empty unless the text has exactly one function of this name, and that names every parameter."""
    name = re.escape(kernel.partition("<")[0].rpartition("::")[2].strip())
    code = _blanked(_DIRECTIVE, _blanked(_NO_CODE, source))
    lists = re.findall(rf"\b{name}\s*\(([^{{}};]*)\)\s*\{{", code)
    named = [re.search(r"[\s*&](\w+)\s*(?:\[.*\])?\s*(?:=.*)?$", x) for x in split_list("".join(lists))]
    return [x[1] for x in named if x] if len(lists) == 1 and all(named) else []
