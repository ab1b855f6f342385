"""A model for each kernel, filed by operator family."""
