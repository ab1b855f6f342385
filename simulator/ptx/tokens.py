"""PTX text as a stream of tokens."""

import re
import struct
from typing import NoReturn

from zeroulp.simulator.ptx.syntax import Immediate, PtxError

MAX_CHARACTERS = 32 << 20

_TOKEN = re.compile(
    r"""[ \t\r\f\v]*(
        \n
      | [A-Za-z_$%.](?:[\w$.]|::)*
      | \d+\.\d*(?:[eE][-+]?\d+)? | \d+[eE][-+]?\d+ | \d\w*
      | //[^\n]* | /\*(?s:.*?)(?:\*/|\Z)
      | "[^"\n]*"?
      | [^ \t\r\f\v]
    )""",
    re.VERBOSE | re.ASCII,
)
_INTEGER = re.compile(r"(0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|[1-9]\d{0,19}|0[0-7]{0,22})U?", re.ASCII)
_FLOAT_BITS = re.compile(r"0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})", re.ASCII)
_DECIMAL = re.compile(r"\d+(\.\d*|(\.\d*)?[eE][-+]?\d+)", re.ASCII)
END = "the end of the text"


class Tokens:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise PtxError(f"the PTX has {len(text):,} characters, and at most {MAX_CHARACTERS:,} are read")
        self._tokens: list[str] = []
        self._lines: list[int] = []
        self.comments: dict[int, str] = {}
        """By line, those that name inlined calls."""
        self.later_asm_lines: set[int] = set()
        """Those of each inline asm statement but its first."""
        line, asm_start = 1, None
        for token in _TOKEN.findall(text.lstrip("\ufeff").rstrip("\0 \t\r\f\v")):
            if token == "\n" or token[:2] in ("//", "/*"):
                if "@[" in token:
                    self.comments[line] = token
                if token.startswith("// begin inline asm"):
                    asm_start = line + 1
                elif asm_start and token.startswith("// end inline asm"):
                    self.later_asm_lines.update(range(asm_start + 1, line))
                    asm_start = None
                line += token.count("\n")
            else:
                self._tokens.append(token)
                self._lines.append(line)
        self._tokens.append(END)
        self._lines.append(line)
        self._at, self.next = 0, self._tokens[0]

    @property
    def line(self) -> int:
        """Of the next token."""
        return self._lines[self._at]

    def fail(self, problem: str) -> NoReturn:
        raise PtxError(f"line {self._lines[max(self._at - 1, 0)]} of the PTX: {problem}")

    def unexpected(self, wanted: str) -> NoReturn:
        found = END if self.next is END else f"{self.next!r:.40}"
        raise PtxError(
            f"line {self.line} of the PTX: expected {wanted}, but found {found}; is the text whole?"
        )

    def take(self) -> str:
        token = self.next
        if token is END:
            self.unexpected("more")
        self._at += 1
        self.next = self._tokens[self._at]
        return token

    def accept(self, token: str) -> bool:
        return self.next == token and bool(self.take())

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.unexpected(repr(token))

    def name(self) -> str:
        if self.next is END or not (self.next[0].isalpha() or self.next[0] in "_$%"):
            self.unexpected("a name")
        return self.take()

    def integer(self) -> int:
        sign = -1 if self.accept("-") else 1
        if not (match := _INTEGER.fullmatch(self.next)):
            self.unexpected("a whole number")
        self.take()
        return sign * int(match[1], 8 if match[1].isdigit() and match[1][0] == "0" else 0)

    def number(self) -> Immediate:
        is_negative = self.accept("-")
        if match := _FLOAT_BITS.fullmatch(self.next):
            code, bits = int(self.take()[2:], 16), 32 if match[1] else 64
        elif _DECIMAL.fullmatch(self.next):
            code, bits = int.from_bytes(struct.pack("<d", float(self.take())), "little"), 64
        else:
            return Immediate(-self.integer() if is_negative else self.integer())
        return Immediate(code ^ is_negative << bits - 1, bits)

    def skip_line(self) -> None:
        """The rest of the line that the last token was on."""
        line = self._lines[self._at - 1]
        while self.line == line and self.next is not END:
            self.take()

    def skip_past(self, token: str) -> None:
        while not self.accept(token):
            self.take()
