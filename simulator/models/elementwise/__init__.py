"""Conversions and special functions."""
