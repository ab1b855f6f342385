"""The errors that the device package raises."""

INSTALL_HINT = (
    "to run on the GPU, in the zeroulp checkout use: uv run --extra cuda13 zeroulp run "
    '(or pip install ".[cuda13]"; for a CUDA 12 driver, write cuda12)'
)


class LaunchError(ValueError):
    """A kernel cannot take these arguments. Raised before anything is launched."""


class DeviceUnavailable(RuntimeError):
    """This machine cannot run the kernel. The message says what is missing and how to get it."""
