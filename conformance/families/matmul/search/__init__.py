"""The recipes of matrix products, for identify."""
