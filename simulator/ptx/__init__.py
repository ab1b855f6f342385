"""The executor: it runs a kernel's PTX on the CPU, with the bits of a GPU."""
