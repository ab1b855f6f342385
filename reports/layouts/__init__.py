"""Layouts as tables, pictures and pages. All of them come from calling the simulator's own functions."""
