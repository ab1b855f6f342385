"""Readers of users' files. Their errors leave the path out, since callers put it in front."""
