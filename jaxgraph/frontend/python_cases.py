"""The graph that a name in a Python file stands for."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgraph.frontend.jax_import.entry import from_jax
from jaxgraph.frontend.plugins import Plugin
from jaxgraph.graph import Graph, GraphError
from jaxgraph.graph.errors import blame, suggest

_FORMS = (
    "name a pair (function, arguments), a graph, a function that returns either, "
    "or a function with example arrays as its defaults"
)
_MOST_NAMES_SHOWN = 12


def named_graph(file: Plugin, name: str) -> Graph:
    """Runs the file. Dots in `name` lead through attributes and the keys of dicts."""
    with blame(source=f"{file.path}:{name}"):
        value = _find(file.module(), name)
        if callable(value):
            value = _pair_from_defaults(value) or _made_by(value, file)
        if isinstance(value, Graph):
            return value
        function, arguments = _pair(value)
        with file.running():
            return from_jax(function, *arguments)


def _find(value: Any, name: str) -> Any:
    for part in name.split("."):
        is_dict = isinstance(value, Mapping)
        if not (part in value if is_dict else hasattr(value, part)):
            names = [str(key) for key in (value if is_dict else dir(value))]
            known = [x for x in names if is_dict or _may_be_a_case(value, x)]
            listing = f"there is {', '.join(known[:_MOST_NAMES_SHOWN])}" if known else ""
            raise GraphError(f"nothing is named {part!r}", hint=suggest(part, names) or listing)
        value = value[part] if is_dict else getattr(value, part)
    return value


def _may_be_a_case(module: Any, name: str) -> bool:
    value = vars(module).get(name) if inspect.ismodule(module) else None
    is_own_function = inspect.isfunction(value) and value.__module__ == module.__name__
    return not name.startswith("_") and (is_own_function or isinstance(value, Graph | tuple | dict))


def _pair_from_defaults(function: Callable[..., Any]) -> tuple[Any, ...] | None:
    """The defaults that hold arrays become arguments, and the others stay as they are."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # it is not written in Python
        raise GraphError("its parameters are unknown", hint=_FORMS) from None
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if missing := [p.name for p in named if p.default is p.empty]:
        raise GraphError(f"the function has no value for {', '.join(missing)}", hint=_FORMS)
    examples = {p.name: p.default for p in named if _holds_data(p.default)}
    if not examples:
        return None

    def by_position(*arguments: Any) -> Any:
        bound = inspect.signature(function).bind()
        bound.apply_defaults()
        bound.arguments.update(zip(examples, arguments, strict=True))
        return function(*bound.args, **bound.kwargs)

    own = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in examples]
    by_position.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    by_position.__name__ = getattr(function, "__name__", type(function).__name__)
    return by_position, tuple(examples.values())


def _holds_data(default: Any) -> bool:
    """A random key does not count: a function that makes a case may well take one."""
    arrays = [x for x in jax.tree.leaves(default) if not isinstance(x, type)]
    return any(
        hasattr(x, "shape") and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in arrays
    )


def _made_by(function: Callable[[], Any], file: Plugin) -> Any:
    with file.running():
        return function()


def _pair(value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    if not (isinstance(value, tuple | list) and value and callable(value[0])):
        hint = _FORMS
        if isinstance(value, Mapping) and value:
            hint = f"add a dot and one of {', '.join(list(map(str, value))[:_MOST_NAMES_SHOWN])}"
        raise GraphError(f"it gives a value of type {type(value).__name__}", hint=hint)
    if len(value) != 2 or not isinstance(value[1], tuple | list):
        hint = "write (function, (x,)) or (function, (x, y))"
        raise GraphError("the function's arguments are not in one tuple", hint=hint)
    return value[0], tuple(value[1])
