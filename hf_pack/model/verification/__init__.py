"""Which way of running a pack gives what its examples give alone."""
