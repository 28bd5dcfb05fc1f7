"""Compile generated code, load it, and run it on XLA's threads."""
