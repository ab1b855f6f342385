"""Kernels that run on the CPU, in the executor of PTX."""
