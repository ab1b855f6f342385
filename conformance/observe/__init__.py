"""Where outputs come from: a GPU, a library, a user's kernel or a recording."""
