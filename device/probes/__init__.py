"""Launchers of the probe kernels, which the conformance suite alone uses."""
