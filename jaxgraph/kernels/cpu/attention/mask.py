"""Find the scores that a mask has made -inf, without computing them."""

import math

from jaxgraph.kernels.cpu.expr.nodes import Expr, literal, node


def masked_out(scores: Expr) -> Expr | None:
    """A condition under which `scores` is -inf whatever the product gives, if there is one."""
    if not scores.placeholders():
        return scores.apply("eq", -math.inf, kind="bool")
    if scores.op == "select_n" and not scores.args[0].placeholders():
        which, *choices = scores.args
        conditions = [masked_out(choice) for choice in choices]
        if any(conditions):
            never = literal(False, "bool", scores.shape)
            operands = which, *(condition or never for condition in conditions)
            return node("select_n", "bool", scores.shape, operands)
    if scores.op in ("round_to", "shorten"):
        return masked_out(scores.args[0])
    if scores.op in ("add", "sub", "mul", "div"):
        masked, other = scores.args
        if scores.op in ("add", "mul") and not masked.placeholders():
            masked, other = other, masked
        if not other.placeholders() and (condition := masked_out(masked)):
            floor = 0.0 if scores.op in ("mul", "div") else -math.inf
            above = other.apply("gt", floor, kind="bool")
            below = other.apply("lt", math.inf, kind="bool")
            return condition.apply("and", above.apply("and", below))
    return None
