"""Bound what JAX remembers of our shapes.

It keeps a trace of each jitted function at each shape for as long as the function lives, and those
of `jax.numpy` live for good. Its other caches have limits of their own.
"""

import itertools

from jaxgraph.compiler import private_jax

SIGNATURES_KEPT = 32
_signatures = itertools.count(1)


def note_signature() -> None:
    """Now and then, drop the traces of JAX's own functions. Compiled code and users' stay."""
    cache = private_jax.trace_cache
    if cache is None or next(_signatures) % SIGNATURES_KEPT:
        return
    for function in {key[0]() for key in cache.cache_keys()}:
        if str(getattr(function, "__module__", "")).startswith(("jax.", "jaxgraph.")):
            cache.evict_weakref(function)
