"""Triton's layouts, from the text that it prints. Triton itself is not needed."""
