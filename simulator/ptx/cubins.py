"""What a cubin says of itself: its machine code, the PTX that its line table counts in, and its assembler."""

import re
import struct
from contextlib import suppress
from dataclasses import dataclass

from zeroulp.simulator.errors import InputError

_VERSION = re.compile(rb"Cuda compilation tools, release [\d.]+, V([\d.]+)")
_SIZED_ATTRIBUTE, _REGISTER_COUNT, _SYMBOL_BYTES = 4, 0x2F, 24


@dataclass(frozen=True)
class Cubin:
    image: bytes
    sections: dict[str, bytes]

    @classmethod
    def read(cls, image: bytes) -> "Cubin":
        try:
            magic, table, entry_bytes, count, names = struct.unpack_from("<5s35xQ10xHHH", image)
            entries = [struct.unpack_from("<I20xQQ", image, table + i * entry_bytes) for i in range(count)]
            _, strings, _ = entries[names]
            sections = {
                image[strings + name : image.index(0, strings + name)].decode(): image[start : start + size]
                for name, start, size in entries
            }
        except (struct.error, IndexError, ValueError, OverflowError):
            magic = b""
        if magic != b"\x7fELF\x02":
            raise InputError("the cubin is damaged, or is no cubin; compile the kernel again")
        return cls(image, sections)

    @property
    def assembler(self) -> str:
        """Before CUDA 13 a cubin has no note of its tools, and ELF's own version is the release."""
        if found := _VERSION.search(self.sections.get(".note.nv.tkinfo", b"")):
            return f"ptxas {found[1].decode()}"
        return "ptxas {}.{}".format(*divmod(int.from_bytes(self.image[20:24], "little"), 10))

    def code(self, kernel: str) -> bytes | None:
        return self.sections.get(f".text.{kernel}")

    @property
    def registers(self) -> dict[str, int]:
        """How many a thread of each kernel has."""
        info, symbols, names = (self.sections.get(x, b"") for x in (".nv.info", ".symtab", ".strtab"))
        counts, offset = {}, 0
        with suppress(struct.error):
            while offset < len(info):
                form, attribute, size = struct.unpack_from("<BBH", info, offset)
                if attribute == _REGISTER_COUNT:
                    symbol, count = struct.unpack_from("<II", info, offset + 4)
                    (name,) = struct.unpack_from("<I", symbols, symbol * _SYMBOL_BYTES)
                    counts[names[name:].partition(b"\0")[0].decode(errors="replace")] = count
                offset += 4 + (size if form == _SIZED_ATTRIBUTE else 0)
        return counts

    def has_lines_of(self, ptx: str) -> bool:
        """Whether its line table counts in this very text. Its copy of the text has some lines blanked."""
        copy = self.sections.get(".nv_debug_ptx_txt", b"").rstrip(b"\0").split(b"\0")
        lines = ptx.encode(errors="replace").split(b"\n")
        return (
            ".nv_debug_line_sass" in self.sections
            and 1 < len(copy) <= len(lines)
            and all(kept.strip() in line for kept, line in zip(copy, lines, strict=False))
        )
