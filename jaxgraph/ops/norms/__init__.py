"""Normalizations. Importing this registers their kinds."""

from jaxgraph.ops.norms import channels, rows  # noqa: F401
