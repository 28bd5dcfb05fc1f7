"""Ops as expressions, which kernels evaluate a vector at a time."""
