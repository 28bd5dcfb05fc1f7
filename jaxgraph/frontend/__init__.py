"""Makes valid graphs: from files, at new shapes, and from Python."""

from jaxgraph.frontend.builder import Builder, Value
from jaxgraph.frontend.inference import infer
from jaxgraph.frontend.loading import load, parse
from jaxgraph.graph.shipped import cases_folder, shipped_cases

__all__ = ["Builder", "Value", "cases_folder", "infer", "load", "parse", "shipped_cases"]
