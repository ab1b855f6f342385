"""Colours of Paul Tol's light scheme, which colour-blind readers tell apart and which takes black text."""

COLOURS = ("#77aadd", "#eedd88", "#ee8866", "#99ddff", "#44bb99", "#ffaabb", "#aaaa00", "#dddddd")
INK, FAINT_INK, PAPER, EMPTY = "#111111", "#444444", "#ffffff", "#f4f4f4"
