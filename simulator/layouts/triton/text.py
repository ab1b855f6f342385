"""Reading a layout from Triton's IR, from Gluon's Python, or from a printed `LinearLayout`.

The IR's attributes are respelt as Python's calls, which `ast` parses. Nothing is evaluated.
"""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

import msgspec

from zeroulp.simulator.errors import InputError
from zeroulp.simulator.layouts.triton.encodings import Encoding

_KINDS = [record.__struct_config__.tag for record in get_args(Encoding)]
_GLUON = {  # a class's kind, and its arguments in their order, each with its name in the IR
    "BlockedLayout": (
        "blocked",
        {
            "size_per_thread": "sizePerThread",
            "threads_per_warp": "threadsPerWarp",
            "warps_per_cta": "warpsPerCTA",
            "order": "order",
        },
    ),
    "NVMMADistributedLayout": (
        "nvidia_mma",
        {"version": "version", "warps_per_cta": "warpsPerCTA", "instr_shape": "instrShape"},
    ),
    "DotOperandLayout": ("dot_op", {"operand_index": "opIdx", "parent": "parent", "k_width": "kWidth"}),
    "SliceLayout": ("slice", {"dim": "dim", "parent": "parent"}),
    "DistributedLinearLayout": (
        "linear",
        {
            "reg_bases": "register",
            "lane_bases": "lane",
            "warp_bases": "warp",
            "block_bases": "block",
            "shape": "shape",
        },
    ),
    "SwizzledSharedLayout": (
        "swizzled_shared",
        {"vec": "vec", "per_phase": "perPhase", "max_phase": "maxPhase", "order": "order"},
    ),
    "NVMMASharedLayout": (
        "nvmma_shared",
        {
            "swizzle_byte_width": "swizzlingByteWidth",
            "element_bitwidth": "elementBitWidth",
            "rank": "rank",
            "transposed": "transposed",
            "fp4_padded": "fp4Padded",
        },
    ),
    "SharedLinearLayout": (
        "shared_linear",
        {"offset_bases": "offset", "block_bases": "block", "alignment": "alignment"},
    ),
    "PaddedSharedLayout": (
        "padded_shared",
        {
            "interval_padding_pairs": "paddings",
            "offset_bases": "offset",
            "block_bases": "block",
            "shape": "shape",
        },
    ),
}
_DIALECT = r"(?:ttg|ttng|triton_gpu)\."
_ATTRIBUTE = re.compile(rf"#?{_DIALECT}(\w+)\s*(?=<)")
_DEFINITION = re.compile(rf"#(\w+)\s*=\s*(?=#{_DIALECT}\w+\s*<)")
_TYPE = re.compile(r"(?:tensor|memdesc)<((?:\d{1,7}x){1,8})(!tt\.ptr<[^>]*>|\w+)\s*,\s*(?=#)")
_CALL = re.compile(r"\s*(?:\w+\.)*\w+Layout\(")
_ALLOCATED = re.compile(r"[^<>\n]*,\s*(\d{1,7}(?:x\d{1,7})*)>")
_BASIS = re.compile(r"\b(\w+)=\d+ -> \(([\d, ]*)\)")
_DEEPEST = 12


@dataclass(frozen=True)
class Printed:
    """A layout, and what the type round it says."""

    encoding: Encoding
    title: str
    shape: tuple[int, ...] | None = None
    element_bytes: int | None = None


def is_triton(text: str) -> bool:
    return text.lstrip().startswith("#") or any(
        (_ATTRIBUTE.search(text), _TYPE.search(text), _CALL.match(text), _BASIS.search(text))
    )


def parse_triton(text: str) -> Printed:
    """Of several lines of IR, the last tensor's type counts, or else the last attribute."""
    shape, element_bytes, aliases = None, None, {}
    if _BASIS.search(text):
        return Printed(_record(_of_bases(text)), "LinearLayout")
    if _CALL.match(text):
        chosen = text.strip()
    else:
        aliases = {match[1]: _attribute_at(text, match.end()) for match in _DEFINITION.finditer(text)}
        if types := list(_TYPE.finditer(text)):
            shape, element_bytes = tuple(map(int, types[-1][1].split("x")[:-1])), _bytes_of(types[-1][2])
            chosen = _attribute_at(text, types[-1].end())
            # The layout of a view is that of the buffer that it lies in, whose shape ends the type.
            if allocated := _ALLOCATED.match(text, types[-1].end() + len(chosen)):
                shape = tuple(map(int, allocated[1].split("x")))[-len(shape) :]
        else:
            chosen = _last_attribute(text)
    title = aliases.get(chosen.removeprefix("#"), chosen)
    return Printed(_record(_fields(chosen, aliases, 0)), " ".join(title.split()), shape, element_bytes)


def _bytes_of(element: str) -> int | None:
    bits = re.match(r"(?:[suif]+|bf)(\d{1,3})", element)
    return 8 if element.startswith("!") else max(int(bits[1]) // 8, 1) if bits else None


def _attribute_at(text: str, start: int) -> str:
    """Up to its closing bracket. An alias has none."""
    if not _ATTRIBUTE.match(text, start):
        return re.split(r"[^#\w]", text[start:], maxsplit=1)[0]
    depth = 0
    for bracket in re.finditer("[<>]", text[start:]):
        depth += 1 if bracket[0] == "<" else -1
        if not depth:
            return text[start : start + bracket.end()]
    raise InputError(f"{text[start:]!r:.60} lacks its closing >")


def _last_attribute(text: str) -> str:
    """The last that lies within no other."""
    found, end = "", 0
    while match := _ATTRIBUTE.search(text, end):
        found = _attribute_at(text, match.start())
        end = match.start() + len(found)
    if not found:
        raise InputError(f"{text!r:.60} holds no layout; give its definition, such as #ttg.blocked<{{…}}>")
    return found


def _as_python(text: str) -> str:
    text = re.sub(r"<\s*\[([-+:,\d\s]*)\]\s*\{", lambda x: f"<{{paddings=[{_as_pairs(x[1])}],", text)
    text = re.sub(r"[{}]", "", _ATTRIBUTE.sub(r"\1", text))
    text = re.sub(r"\b(true|false)\b", lambda flag: flag[0].title(), text)
    return " ".join(text.replace("#", "").translate(str.maketrans("<>", "()")).split())


def _as_pairs(paddings: str) -> str:
    return re.sub(r"(\d+)\s*:\s*\+(\d+)", r"[\1,\2]", paddings)


def _fields(text: str, aliases: Mapping[str, str], depth: int) -> Any:
    try:
        return _value(ast.parse(_as_python(text), mode="eval").body, aliases, depth)
    except InputError:
        raise
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"cannot read {text!r:.60}; give it as Triton prints it, with numbers only"
        ) from None


def _value(node: ast.expr, aliases: Mapping[str, str], depth: int) -> Any:
    if depth > _DEEPEST:
        raise InputError(f"layouts are nested more than {_DEEPEST} deep; does one name itself as its parent?")
    if isinstance(node, ast.Name):
        if node.id not in aliases:
            raise InputError(f"#{node.id:.40} is not defined; put its line `#{node.id:.40} = …` in the text")
        return _fields(aliases[node.id], aliases, depth + 1)
    if not isinstance(node, ast.Call):
        return ast.literal_eval(node)
    name = ast.unparse(node.func).rpartition(".")[2]
    kind, names = _GLUON.get(name, (name, {}))
    if kind not in _KINDS:
        raise InputError(f"Triton's {name!r:.40} is not drawn; these are: {', '.join(_KINDS)}")
    names = names | {"cga_layout": "CGALayout"}
    given = dict(zip(list(names)[: len(node.args)], node.args, strict=True))
    given |= {str(keyword.arg): keyword.value for keyword in node.keywords}
    fields = {
        names.get(key, key): _value(x, aliases, depth + 1) if key == "parent" else ast.literal_eval(x)
        for key, x in given.items()
    }
    if "version" in fields:
        fields["versionMajor"], fields["versionMinor"] = fields.pop("version")
    return fields | {"kind": kind}


def _of_bases(text: str) -> dict[str, Any]:
    """From lines such as `- register=1 -> (0, 1)`, which come in rising order."""
    fields: dict[str, Any] = {}
    for name, vector in _BASIS.findall(text):
        fields.setdefault(name, []).append([int(x) for x in re.findall(r"\d{1,9}", vector)])
    # Its results may come in any order, such as dim1 before dim0.
    if names := re.findall(r"dim(\d) \(size \d+\)", text):
        order = sorted(range(len(names)), key=names.__getitem__)
        if any(len(vector) != len(order) for vectors in fields.values() for vector in vectors):
            raise InputError(f"each basis needs {len(order)} numbers, one for each of the out dims")
        fields = {name: [[x[i] for i in order] for x in vectors] for name, vectors in fields.items()}
    return fields | {"kind": "shared_linear" if "offset" in fields else "linear"}


def _record(fields: Any) -> Encoding:
    try:
        record: Encoding = msgspec.convert(fields, Encoding)
    except msgspec.ValidationError as error:
        raise InputError(f"this is no layout of Triton's: {error!s:.160}") from None
    return record
