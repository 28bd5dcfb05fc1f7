"""Time programs in turns, and judge the differences. Importing this does not import JAX."""

from jaxgraph.driver.timing.rounds import Budget, Ratio, TimedCall, Timing, measure, ratio

__all__ = ["Budget", "Ratio", "TimedCall", "Timing", "measure", "ratio"]
