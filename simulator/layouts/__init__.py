"""Which thread, register or byte holds what."""
