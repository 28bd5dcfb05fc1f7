"""A small vector IR, with its loads, stores and maths."""
