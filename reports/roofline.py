"""The kernels of `zeroulp bench` under an H100's ceilings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zeroulp.conformance.bench.timing import Measurement
from zeroulp.reports.palette import BLUE, ORANGE
from zeroulp.reports.plots import canvas, png

_MEMORY_BYTES_A_SECOND = 3.35e12
_CEILINGS = {
    "FP8 and int8 tensor cores": (1979, 2),
    "f16 tensor cores": (989, -10),
    "float32 CUDA cores": (67, 2),
}
"""From the data sheet of the H100 SXM, in 10^12 operations a second. Then the label's offset in points."""
_STYLES = {
    "gemm_fp8": ("FP8 GEMM", BLUE, "o"),
    "gemm_int8": ("int8 GEMM", "#e69f00", "D"),
    "split_k": ("split-K f16 GEMM", "#009e73", "s"),
    "attention": ("decode attention", ORANGE, "^"),
}
_NOTE: dict[str, Any] = {"size": 7.5, "color": "#555555"}


def roofline(measured: Sequence[Measurement]) -> bytes:
    axes, intensity = canvas(6.4, 3.8, left=0.7, top=0.15), np.geomspace(1, 10000, 400)
    memory_bound = intensity * _MEMORY_BYTES_A_SECOND / 1e12
    for label, (ceiling, above) in _CEILINGS.items():
        axes.loglog(intensity, np.minimum(memory_bound, ceiling), color="#999999", lw=0.9)
        axes.annotate(label, (9500, ceiling), (0, above), textcoords="offset points", ha="right", **_NOTE)
    axes.annotate("memory, 3.35 TB/s", (25, 110), rotation=38, **_NOTE)
    for kernel, (label, colour, marker) in _STYLES.items():
        if points := [m.roofline for m in measured if m.roofline and m.name.startswith(f"{kernel}/")]:
            x = [point["operations"] / point["bytes"] for point in points]
            y = [point["operations"] / point["seconds"] / 1e12 for point in points]
            axes.scatter(x, y, 22, colour, marker=marker, label=label, zorder=3, ec="white", lw=0.4)
    axes.set(xlim=(1, 10000), ylim=(2, 3500), xlabel="operations a byte", ylabel="10¹² operations a second")
    axes.legend(fontsize=8, frameon=False, loc="upper left")
    return png(axes)
