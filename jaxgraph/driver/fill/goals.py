"""How large each tensor should be for the ops downstream of it."""

from jaxgraph.graph import Graph, Op
from jaxgraph.ops import traits_of
from jaxgraph.ops.sizes import Goal, wants_nonzero, wants_positive_for_a_sign

SCALAR_GAIN = 4.0  # keeps a scalar factor or divisor far enough from 1 to be missed if dropped


def find_goals(graph: Graph) -> dict[int, Goal]:
    """Work back from the outputs. Of several readers' wishes, the smallest wins."""
    goals = dict.fromkeys(graph.tensors, Goal())
    for op in reversed(graph.ops):
        for position, tensor in enumerate(op.inputs):
            old, new = goals[tensor.id], _operand_goal(op, position, goals[op.outputs[0].id])
            sizes = [rms for rms in (old.rms, new.rms) if rms]
            sign = old.sign if old.sign == "positive" or new.sign == "any" else new.sign
            goals[tensor.id] = Goal(min(sizes, default=None), sign)
    return goals


def _operand_goal(op: Op, position: int, result: Goal) -> Goal:
    traits = traits_of(op)
    match traits.role(position):
        case "term" | "condition":
            return wants_positive_for_a_sign(op, result)
        case "subtrahend":
            return Goal(result.rms)
        case "divisor":
            return wants_nonzero(op, result)
        case "factor":
            is_scaled = any(t.size == 1 for n, t in enumerate(op.inputs) if n != position)
            if is_scaled and result.rms and result.rms < SCALAR_GAIN:
                return Goal(result.rms * SCALAR_GAIN, result.sign)
            return result
    return traits.wants(op, result) if position == 0 else Goal()
