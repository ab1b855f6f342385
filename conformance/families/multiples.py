"""The sizes that a user's tiled kernel needs of its hard cases."""

from collections.abc import Mapping

from zeroulp.simulator.errors import InputError


def multiples_of(multiple_of: Mapping[str, int], axes: str) -> tuple[int, ...]:
    """For each axis, whose name is a letter."""
    if not isinstance(multiple_of, Mapping) or not all(
        axis in (*axes,) and type(step) is int and 0 < step <= 1024 for axis, step in multiple_of.items()
    ):
        names = f"{', '.join(axes[:-1])} or {axes[-1]}"
        raise InputError(f"multiple_of is {multiple_of!r:.60}; give {names} a whole number from 1 to 1024")
    return tuple(multiple_of.get(axis, 1) for axis in axes)


def rounded_up(shape: tuple[int, ...], multiples: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size + -size % step for size, step in zip(shape, multiples, strict=True))
