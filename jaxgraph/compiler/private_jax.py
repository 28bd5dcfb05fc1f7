"""The private and experimental parts of JAX that jaxgraph imports, each None if it is gone.

A caller must work without them, if more slowly or more cautiously.
"""

import pkgutil
from operator import attrgetter
from typing import Any


def _find(name: str, *attributes: str) -> Any:
    """What `module` or `module:object` names, provided that it has these attributes."""
    try:
        found = pkgutil.resolve_name(name)
        for attribute in attributes:
            attrgetter(attribute)(found)
    except (AttributeError, ImportError):
        return None
    return found


batched_device_put = _find("jax._src.interpreters.pxla:batched_device_put")
checkify = _find("jax._src.checkify", "checkify_jaxpr", "error_checks")
collect_garbage = _find("jaxlib._jax:collect_garbage")
serialize_executable = _find(
    "jax.experimental.serialize_executable", "serialize", "deserialize_and_load"
)
trace_cache = _find(
    "jax._src.interpreters.partial_eval:trace_to_jaxpr", "cache_keys", "evict_weakref"
)
xla_bridge = _find("jax._src.xla_bridge", "_backends", "_backend_lock.locked")
