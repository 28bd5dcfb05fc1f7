"""Keep kernels loaded for as long as JAX can run them.

JAX keeps a lease with the Python object of a compiled function. But its dispatcher may hold the
executable for longer, and so may a call that is still running. So the kernels of a lease that has
ended are only retired. When there are many, those that no executable names are let go.
"""

import re
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.extend.backend

from jaxgraph.kernels.step import GeneratedCode

_MOST_RETIRED = 1024

_lock = threading.Lock()
_retired: deque[GeneratedCode] = deque()  # the oldest first
_in_use: set[GeneratedCode] = set()  # retired, but named by an executable at the last sweep


class Lease:
    pass


def lease(codes: Collection[GeneratedCode]) -> Lease:
    with _lock:
        if len(_retired) > _MOST_RETIRED and all(map(_is_done, jax.live_arrays("cpu"))):
            _sweep()
    new = Lease()
    weakref.finalize(new, _retired.extend, codes).atexit = False
    return new


def _is_done(array: Any) -> bool:
    return bool(array.is_deleted() or array.is_ready())


def _sweep() -> None:
    """Of the older half, which leaves time to a running call whose results were dropped too."""
    _in_use.update([_retired.popleft() for _ in range(len(_retired) // 2)])
    executables = jax.extend.backend.get_backend("cpu").live_executables()
    texts = (module.to_string() for each in executables for module in each.hlo_modules())
    named = named_keys(texts)
    _in_use.difference_update([code for code in _in_use if code.key not in named])


def named_keys(hlo_texts: Iterable[str]) -> set[int]:
    return {int(key) for text in hlo_texts for key in re.findall(r"key = (\d+)", text)}
