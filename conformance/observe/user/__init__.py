"""A user's kernel: running it, and watching the files that decide its bits."""
