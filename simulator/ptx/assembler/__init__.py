"""Reading from a kernel's machine code what the assembler decided. `decisions` is the entry."""
