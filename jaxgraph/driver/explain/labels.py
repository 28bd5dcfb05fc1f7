"""Give back the op ids that XLA drops when it rewrites a convolution or splits a reduction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jaxgraph.compiler import Partition, hlo
from jaxgraph.compiler.hlo import Computations, HloInstruction
from jaxgraph.kernels.step import Step
from jaxgraph.ops import traits_of

PRODUCTS = ("dot", "convolution", "custom-call")


@dataclass(frozen=True)
class _Claimant:
    step: Step
    parameters: frozenset[int]  # those upstream of it


def restore_labels(entry: str, computations: Computations, partition: Partition) -> Computations:
    body = computations[entry]
    inside = {each.name: list(hlo.nested(each, computations)) for each in body}
    scopes = _of_products(body, inside, partition) | _of_partial_reductions(body, inside)
    return {
        name: [_labelled(each, scopes[each.name]) if each.name in scopes else each for each in body]
        for name, body in computations.items()
    }


def _of_products(
    body: Sequence[HloInstruction], inside: Computations, partition: Partition
) -> dict[str, str]:
    """A rewritten product still depends on the parameters that its op does, and on no others."""
    products = {name: [i for i in each if i.opcode in PRODUCTS] for name, each in inside.items()}
    done = {i for each in products.values() for product in each for i in product.op_ids}
    claimants, upstream = list(_claimants(partition)), _upstream(body)
    scopes: dict[str, str] = {}
    for instruction in body:
        for product in (each for each in products[instruction.name] if not each.op_ids):
            # The nearest op that could have made it. Of equals, the first that has no product yet.
            fitting = [each for each in claimants if each.parameters >= upstream[instruction.name]]
            ranks = [
                (
                    len(each.parameters),
                    each.step.outputs[0].size != product.arrays[0].size,
                    each.step.ops[0].id in done,
                )
                for each in fitting
            ]
            if fitting:
                step = fitting[ranks.index(min(ranks))].step
                scopes[product.name] = step.scope
                done.add(step.ops[0].id)
    return scopes


def _of_partial_reductions(body: Sequence[HloInstruction], inside: Computations) -> dict[str, str]:
    """A long reduction becomes a chain of windows, of which only the last link keeps its label."""
    scopes: dict[str, str] = {}
    feeds: dict[str, str] = {}  # by instruction, the scope of the reduction that it leads to
    for instruction in reversed(body):
        scope = feeds.get(instruction.name)
        for each in reversed(inside[instruction.name]):
            if each.opcode == "reduce" and each.scopes:
                scope = "ops_{}.{}".format(*each.scopes[-1])
            elif each.opcode == "reduce-window" and scope and not each.scopes:
                scopes[each.name] = scope
        if scope:
            feeds |= dict.fromkeys(instruction.operands, scope)
    return scopes


def _labelled(instruction: HloInstruction, scope: str) -> HloInstruction:
    label = f', metadata={{op_name="{scope}"}}'
    return replace(instruction, attributes=instruction.attributes + label)


def _upstream(body: Sequence[HloInstruction]) -> dict[str, frozenset[int]]:
    found: dict[str, frozenset[int]] = {}
    for each in body:
        own = frozenset([int(each.arguments)] if each.opcode == "parameter" else [])
        found[each.name] = own.union(*(found[name] for name in each.operands))
    return found


def _claimants(partition: Partition) -> Iterator[_Claimant]:
    found = {tensor.id: frozenset([n]) for n, tensor in enumerate(partition.inputs)}
    for step in partition.steps:
        parameters = frozenset[int]().union(*(found[tensor.id] for tensor in step.inputs))
        found |= {tensor.id: parameters for tensor in step.outputs}
        if step.code is None and any(traits_of(op).product for op in step.ops):
            yield _Claimant(step, parameters)
