"""The one error that the oracle raises for bad input."""


class InputError(ValueError):
    """An argument, tensor or file cannot be used. The message names the cause and the fix."""
