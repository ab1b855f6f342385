"""The split-K semaphore's protocol, and its proof over every interleaving."""
