"""`jaxgraph.jit`: `jax.jit` around one primitive, which becomes a graph when JAX lowers it.

So JAX itself handles arguments, caching and dispatch, and its transformations happen first.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax

from jaxgraph.compiler import forks
from jaxgraph.compiler.jit import transformations  # noqa: F401  (registers the rules)
from jaxgraph.compiler.jit.primitive import JitOptions, fused
from jaxgraph.compiler.options import Options
from jaxgraph.frontend.rules import Rule


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    winograd: bool | Literal["always"] = True,
    extensions: Sequence[Rule] = (),
    **jit_options: Any,
) -> Any:
    """`jax.jit`, with generated kernels on the CPU. It takes all of `jax.jit`'s options.

    `winograd` and `extensions` are those of `jaxgraph.compile`.
    """
    if function is None:
        return functools.partial(jit, winograd=winograd, extensions=extensions, **jit_options)
    if not callable(function):
        raise TypeError(f"Expected a callable value, got {function}")
    chosen = Options(winograd=winograd, extensions=extensions)
    options = None if chosen == Options() else JitOptions(chosen)

    @functools.wraps(function, updated=())
    def with_kernels(*args: Any, **kwargs: Any) -> Any:
        forks.refuse_if_forked()
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return function(*args, **kwargs)
        return fused(functools.partial(function, *args, **kwargs), options)

    return jax.jit(with_kernels, **jit_options)
