"""The line of the user's Python that an operation of PyTorch's comes from."""

import inspect
from types import FrameType

from zeroulp.simulator.ptx.places import Place

_LIBRARIES = ("zeroulp", "torch", "triton", "numpy", "contextlib")


def is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


def calling_line() -> Place:
    frame = inspect.currentframe()
    while frame and not is_users(frame):
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno) if frame else Place("PyTorch")
