"""The launchers of the kernels in cuda/."""
