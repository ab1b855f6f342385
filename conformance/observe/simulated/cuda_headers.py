"""The headers that nvcc would find: NVIDIA's, from its wheels, and what kernels use of the standard ones."""

import math
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np

from zeroulp.simulator.errors import ToolUnavailable

_LANDMARKS = {
    "nvidia-cuda-runtime": "cuda_fp16.h",
    "nvidia-cuda-crt": "crt/mma.h",
    "nvidia-cuda-cccl": "nv/target",
}
"""A header of each wheel, by which its folder is found."""
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}  # as libcu++ has them under NVRTC
_MATH = """
abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs fdim floor
fma fmax fmin fmod frexp hypot ilogb ldexp lgamma llrint llround log log10 log1p log2 logb lrint lround modf
nearbyint nextafter pow remainder remquo rint round scalbn sin sinh sqrt tan tanh tgamma trunc
isfinite isinf isnan signbit
"""
_FOR_THE_HOST = """
chrono ctime cuda_profiler_api.h fstream functional iomanip iostream map memory numeric random sstream
stdexcept string sys/time.h thread time.h unistd.h unordered_map vector
torch/extension.h torch/all.h torch/library.h torch/types.h ATen/ATen.h ATen/cuda/CUDAContext.h
c10/cuda/CUDAException.h c10/cuda/CUDAGuard.h c10/cuda/CUDAStream.h
"""
"""They are empty here: only host code uses them, and that is left out."""


@cache
def include_folders() -> tuple[Path, ...]:
    return tuple(dict.fromkeys(_folder(wheel, header) for wheel, header in _LANDMARKS.items()))


def _folder(wheel: str, header: str) -> Path:
    try:
        for file in metadata.files(wheel) or ():
            if file.match(header):
                return Path(file.locate()).parents[header.count("/")]
    except metadata.PackageNotFoundError:
        pass
    raise ToolUnavailable(
        f'simulating CUDA C++ needs {wheel}; in the zeroulp checkout run: pip install ".[simulate]"'
    )


def _defines(**macros: object) -> str:
    return "".join(f"#ifndef {name}\n#define {name} ({value})\n#endif\n" for name, value in macros.items())


def _in_std(*names: str) -> str:
    return f"namespace std {{ {' '.join(f'using ::{name};' for name in names)} }}\n"


def _stdint() -> str:
    types = {"intptr_t": "long long", "uintptr_t": "unsigned long long"}
    limits = {"SIZE_MAX": "~size_t(0)"}
    for bits, name in _INTEGERS.items():
        types |= {f"int{bits}_t": f"signed {name}", f"uint{bits}_t": f"unsigned {name}"}
        signed, unsigned = {32: ("", "U"), 64: ("LL", "ULL")}.get(bits, ("", ""))
        limits[f"INT{bits}_MAX"] = f"{2 ** (bits - 1) - 1}{signed}"
        limits[f"INT{bits}_MIN"] = f"-INT{bits}_MAX - 1"
        limits[f"UINT{bits}_MAX"] = f"{2**bits - 1}{unsigned}"
    aliases = "".join(f"using {name} = {meaning};\n" for name, meaning in types.items())
    return aliases + _in_std(*types) + _defines(**limits)


def _float_limits() -> str:
    limits = {}
    for prefix, dtype, suffix in (("FLT", np.float32, "f"), ("DBL", np.float64, "")):
        facts = np.finfo(dtype)
        for name, value in (("MAX", facts.max), ("MIN", facts.smallest_normal), ("EPSILON", facts.eps)):
            limits[f"{prefix}_{name}"] = float(value).hex() + suffix
    return _defines(**limits)


def _math() -> str:
    """`std::exp` and the others are CUDA's own functions, as they are under nvcc."""
    constants = _defines(
        INFINITY="__builtin_bit_cast(float, 0x7f800000)",
        NAN="__builtin_bit_cast(float, 0x7fc00000)",
        HUGE_VALF="INFINITY",
        HUGE_VAL="double(INFINITY)",
        M_E=math.e,
        M_LOG2E="1.44269504088896340736",
        M_LOG10E="0.43429448190325182765",
        M_LN2="0.69314718055994530942",
        M_LN10="2.30258509299404568402",
        M_PI=math.pi,
        M_PI_2=math.pi / 2,
        M_PI_4=math.pi / 4,
        M_1_PI="0.31830988618379067154",
        M_2_PI="0.63661977236758134308",
        M_2_SQRTPI="1.12837916709551257390",
        M_SQRT2="1.41421356237309504880",
        M_SQRT1_2="0.70710678118654752440",
    )
    return constants + _in_std(*_MATH.split())


_ALGORITHM = """namespace std {
template <class T> __device__ constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> __device__ constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
template <class T> __device__ constexpr const T& clamp(const T& x, const T& low, const T& high) {
  return x < low ? low : high < x ? high : x;
}
}"""


@cache
def standard_headers() -> dict[str, str]:
    """The text of each, by its name."""
    of_c = {
        "assert": "",
        "float": _float_limits(),
        "limits": "#include <cuda/std/climits>",
        "math": _math(),
        "stdbool": "",
        "stddef": _in_std("size_t", "ptrdiff_t"),
        "stdint": _stdint(),
        "stdio": _in_std("printf"),
        "stdlib": _in_std("size_t", "abs"),
        "string": _in_std("memcpy", "memset"),
    }
    texts = dict.fromkeys(_FOR_THE_HOST.split(), "namespace std {}") | {"algorithm": _ALGORITHM}
    for name, text in of_c.items():
        texts |= {f"{name}.h": text, f"c{name}": f"#include <{name}.h>"}
    for name in ("array", "bit", "limits", "tuple", "type_traits", "utility"):
        texts[name] = f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}"
    return {name: f"#pragma once\n{text}\n" for name, text in texts.items()}
