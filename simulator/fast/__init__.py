"""The hot instructions in Numba. Tests hold them equal to the definitions."""
