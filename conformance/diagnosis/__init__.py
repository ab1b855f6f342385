"""Where a kernel went wrong, and why. A cause is tested by replaying the oracle with it, on every output."""
