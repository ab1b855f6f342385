"""The errors that the device package raises."""

INSTALL_HINT = 'in the zeroulp checkout run: pip install ".[cuda13]" (or ".[cuda12]")'


class LaunchError(ValueError):
    """A kernel cannot take these arguments. Raised before anything is launched."""


class DeviceUnavailable(RuntimeError):
    """This machine cannot run the kernel. The message says what is missing and how to get it."""
