"""Faults planted in our own CUDA source, and the checks that catch them."""
