"""The errors that the oracle raises for bad input."""


class InputError(ValueError):
    """An argument, tensor or file cannot be used. The message names the cause and the fix."""


class AmbiguityError(InputError):
    """Tensors can be read in several ways, and the message names the setting that says which."""
