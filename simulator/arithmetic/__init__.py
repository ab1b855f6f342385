"""The instructions as plain NumPy, which is their definition."""
