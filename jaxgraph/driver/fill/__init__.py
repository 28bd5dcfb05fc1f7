"""Seeded inputs that suit their roles in a graph."""

from jaxgraph.driver.fill.inputs import sample_inputs

__all__ = ["sample_inputs"]
