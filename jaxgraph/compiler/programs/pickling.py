"""A program travels as what it was made from, and is compiled again where it arrives."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle

from jaxgraph.compiler.options import Options
from jaxgraph.frontend.rules import Rewrite
from jaxgraph.graph import Graph
from jaxgraph.ops import OPS, traits_of
from jaxgraph.reference import REFERENCES

T = TypeVar("T")


def dump_code(graph: Graph, options: Options) -> bytes:
    """The options with their rules, and the user's ops. Lambdas and closures go by value."""
    rewrites = any(isinstance(rule, Rewrite) for rule in options.rules)  # they may add any op
    kinds = set(OPS) if rewrites else {op.kind for op in graph.ops}
    users = [kind for kind in kinds if not traits_of(kind).built_in]
    custom = {kind: (OPS[kind], REFERENCES.get(kind)) for kind in users}
    content: bytes = cloudpickle.dumps((options, custom))
    return content


def restore(make: Callable[..., T], graph: Graph, constants: Any, code: bytes, *more: Any) -> T:
    """Register the ops in `code`, as `jaxgraph.op` would, and make the program."""
    options, custom = pickle.loads(code)
    for kind, (definition, reference) in custom.items():
        OPS[kind] = definition
        if reference:
            REFERENCES[kind] = reference
    return make(graph, constants, options, *more)
