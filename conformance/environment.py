"""Numbers that users set in the environment. This imports only the standard library."""

import math
import os


def seconds_from(variable: str, default: float, refusal: type[ValueError] = ValueError) -> float:
    text = os.environ.get(variable, "").strip() or str(default)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise refusal(f"{variable} is {text!r:.40}; set it to a number from 0 up, or to inf")
    return seconds
