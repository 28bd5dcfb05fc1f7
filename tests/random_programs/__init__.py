"""Seeded random JAX programs, and a judge that holds any `jit` to what `jax.jit` gives."""

from random_programs.judge import Judgement, judge
from random_programs.program import BLOCKS, Program, random_program

__all__ = ["BLOCKS", "Judgement", "Program", "judge", "random_program"]
