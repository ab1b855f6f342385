"""`zeroulp.simulate`."""

from collections.abc import Iterator
from contextlib import contextmanager

from zeroulp.conformance.observe.simulated.session import Session, opened


@contextmanager
def simulate(*, seed: int = 0) -> Iterator[Session]:
    """Run the kernels that the block launches on the CPU, with an H100's bits."""
    with opened(Session(seed)) as session:
        yield session
