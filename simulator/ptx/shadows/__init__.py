"""Shadows: beside each value that was rounded, the float64 that it would be if nothing had been.

That is kept in a note on one byte of the value: the top byte of a float, and the lowest of an integer. So
whatever only moves bytes moves notes, without knowing what the bytes mean. A value with no note is exact.
"""
