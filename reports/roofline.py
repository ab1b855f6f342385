"""The kernels of `zeroulp bench` under an H100's ceilings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zeroulp.reports.plots import canvas, png

_MEMORY_BYTES_A_SECOND = 3.35e12
_CEILINGS = {"FP8 and int8 tensor cores": 1979, "f16 tensor cores": 989, "float32 CUDA cores": 67}
"""From the data sheet of the H100 SXM, in 10^12 operations a second."""
_STYLES = {
    "gemm_fp8": ("FP8 GEMM", "#0072b2", "o"),
    "gemm_int8": ("int8 GEMM", "#e69f00", "D"),
    "split_k": ("split-K f16 GEMM", "#009e73", "s"),
    "attention": ("decode attention", "#d55e00", "^"),
}


def roofline(benchmarks: Sequence[Mapping[str, Any]]) -> bytes:
    axes, intensity = canvas(6.4, 3.8, left=0.7, top=0.15), np.geomspace(1, 10000, 400)
    for label, ceiling in _CEILINGS.items():
        axes.loglog(
            intensity, np.minimum(intensity * _MEMORY_BYTES_A_SECOND / 1e12, ceiling), color="#999999", lw=0.9
        )
        axes.annotate(
            label,
            (9500, ceiling),
            (0, 2 if ceiling != 989 else -10),
            textcoords="offset points",
            ha="right",
            size=7.5,
            color="#555555",
        )
    axes.annotate("memory, 3.35 TB/s", (25, 110), rotation=38, size=7.5, color="#555555")
    for kernel, (label, colour, marker) in _STYLES.items():
        points = [b["roofline"] for b in benchmarks if b["roofline"] and b["name"].startswith(f"{kernel}/")]
        if points:
            x, y = (
                [p["operations"] / p[key] / unit for p in points]
                for key, unit in (("bytes", 1), ("seconds", 1e12))
            )
            axes.scatter(
                x, y, 22, colour, marker=marker, label=label, zorder=3, edgecolors="white", linewidths=0.4
            )
    axes.set(xlim=(1, 10000), ylim=(2, 3500), xlabel="operations a byte", ylabel="10¹² operations a second")
    axes.legend(fontsize=8, frameon=False, loc="upper left")
    return png(axes)
