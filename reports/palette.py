"""The colours of all pictures. Readers with any common colour blindness tell them apart."""

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#666666"
COLOURS = ("#77aadd", "#eedd88", "#ee8866", "#99ddff", "#44bb99", "#ffaabb", "#aaaa00", "#dddddd")
"""Paul Tol's light scheme, which takes black text."""
INK, FAINT_INK, PAPER, EMPTY = "#111111", "#444444", "#ffffff", "#f4f4f4"
