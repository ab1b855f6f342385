"""A kernel's traffic: each instruction's wavefronts and sectors, and the thread that stored each byte."""
