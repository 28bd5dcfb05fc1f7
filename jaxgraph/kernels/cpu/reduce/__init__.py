"""Kernels for SoftMax, the norms and reductions."""
