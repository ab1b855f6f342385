"""Ordinary and hard values for matrix products. Recordings hold digests of them, so none may change."""
