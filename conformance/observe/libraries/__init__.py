"""Other people's kernels: how to call them, how to see what they ran, and sweeps over the shapes of LLMs."""
