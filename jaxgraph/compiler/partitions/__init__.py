"""Steps in groups, each of which XLA compiles to one executable."""
