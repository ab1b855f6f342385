"""The errors that the device package raises."""


class LaunchError(ValueError):
    """A kernel cannot take these arguments. Raised before anything is launched."""


class DeviceUnavailable(RuntimeError):
    """This machine cannot run the kernel. The message says what is missing and how to get it."""
