"""Refuse to work in a process that was forked after JAX had started.

Such a child has XLA's thread pools without their threads, and locks that nobody will release.
Whether a call would finish there depends on what XLA hands to a thread, so none is tried.
"""

import os
from pathlib import Path

from jaxgraph.compiler.private_jax import xla_bridge
from jaxgraph.graph import GraphError

_FORKED_WITHOUT_EXEC = 0x40  # among the flags that Linux shows for a process


def refuse_if_forked() -> None:
    """Call this before anything that takes a lock or uses a device."""
    if _forked:
        raise GraphError(
            "this process was forked after JAX had started, and JAX's threads do not survive that",
            hint='start workers with multiprocessing.get_context("spawn"); a program can be '
            "pickled and sent to them",
        )


def _jax_has_started() -> bool:
    """JAX's own test takes a lock, which may have been held at the fork."""
    if xla_bridge is None:  # a needless refusal is better than a hang
        return True
    return bool(xla_bridge._backends) or xla_bridge._backend_lock.locked()


def _was_forked_before_import() -> bool:
    """No hook of ours saw such a fork, but Linux shows it, and that XLA's threads are gone."""
    process = Path("/proc/self")
    if not (xla_bridge and xla_bridge._backends and process.exists()):
        return False
    flags = int((process / "stat").read_bytes().rpartition(b")")[2].split()[6])
    if not flags & _FORKED_WITHOUT_EXEC:
        return False
    return not any(_is_xlas(thread) for thread in (process / "task").iterdir())


def _is_xlas(thread: Path) -> bool:
    try:
        return b"XLA" in (thread / "comm").read_bytes()
    except OSError:  # it has just ended
        return False


def _note_fork() -> None:
    global _forked
    _forked = _jax_has_started()


_forked = _was_forked_before_import()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
