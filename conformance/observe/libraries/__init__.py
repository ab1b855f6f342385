"""Other people's kernels: how to call them, and how to see what they ran."""
