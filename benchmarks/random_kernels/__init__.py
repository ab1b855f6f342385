"""Seeded random PTX kernels, to hold the executor to a GPU. `__main__` says how to run them."""
