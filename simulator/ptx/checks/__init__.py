"""Races, and unwritten memory: the faults that a kernel's bits need not show.

A launch runs once with vector clocks, which find the reads that are unordered or of unwritten bytes. If there
are any, it is repeated with other bytes given to those reads, to see whether they matter.
"""
