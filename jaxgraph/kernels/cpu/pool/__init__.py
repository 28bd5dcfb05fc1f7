"""Pooling, interpolation and their gradients."""
