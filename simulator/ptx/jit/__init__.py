"""Python that writes machine code: a function runs once on symbolic values, and LLVM compiles what it did."""
