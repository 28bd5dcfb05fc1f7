"""Hold a program's outputs against the reference, within what rounding allows."""

from jaxgraph.driver.check.checker import check, expect

__all__ = ["check", "expect"]
