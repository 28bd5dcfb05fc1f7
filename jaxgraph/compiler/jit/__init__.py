"""`jaxgraph.jit`: `jax.jit` around one primitive, which becomes a graph when JAX lowers it.

So JAX itself handles arguments, caching and dispatch, and its transformations happen first.
"""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, Literal

import jax

from jaxgraph.compiler import forks
from jaxgraph.compiler.jit import transformations  # noqa: F401  (registers the rules)
from jaxgraph.compiler.jit.donation import Donated
from jaxgraph.compiler.jit.primitive import JitOptions, fused
from jaxgraph.compiler.options import Options
from jaxgraph.frontend.rules import Rule

_WRAPPER = "_jaxgraph_wrapper"


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    winograd: bool | Literal["always"] = True,
    threads: int | None = None,
    tune: bool | None = None,
    extensions: Sequence[Rule] = (),
    **jit_options: Any,
) -> Any:
    """`jax.jit`, with generated kernels on the CPU. It takes all of `jax.jit`'s options.

    `winograd`, `threads`, `tune` and `extensions` are those of `jaxgraph.compile`.
    """
    ours: dict[str, Any] = {"winograd": winograd, "threads": threads, "tune": tune}
    if function is None:
        return functools.partial(jit, extensions=extensions, **ours, **jit_options)
    if not callable(function):
        raise TypeError(f"Expected a callable value, got {function}")
    chosen = Options(extensions=extensions, **ours)
    donated = Donated.of(function, jit_options)
    if chosen == Options():
        return jax.jit(_kept_wrapper(function, donated), **jit_options)
    return jax.jit(_wrapper(function, JitOptions(chosen), donated), **jit_options)


def _kept_wrapper(function: Callable[..., Any], donated: Donated) -> Callable[..., Any]:
    """JAX's caches go by the wrapper, so `jit(f)(x)` in a loop must find the same one each time.

    It is kept on the function: in a table it would keep the function alive.
    """
    if not isinstance(function, FunctionType):
        return _wrapper(function, None, donated)
    wrappers = vars(function).get(_WRAPPER, {})
    kept: Any = wrappers.get(donated)
    if kept is None or kept.__wrapped__ is not function:  # `functools.wraps` copies attributes
        kept = _wrapper(function, None, donated)
        vars(function)[_WRAPPER] = wrappers | {donated: kept}
    return kept  # type: ignore[no-any-return]


def _wrapper(
    function: Callable[..., Any], options: JitOptions | None, donated: Donated
) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def with_kernels(*args: Any, **kwargs: Any) -> Any:
        forks.refuse_if_forked()
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return function(*args, **kwargs)
        thunk = functools.partial(function, *args, **kwargs)
        return fused(thunk, options, donated.leaves(args, kwargs))

    return with_kernels
