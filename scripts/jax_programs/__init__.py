"""JAX programs as people write them, for `compare_jit.py`. Each gives a function and arguments."""
