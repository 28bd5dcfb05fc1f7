"""Where in the user's own code an equation comes from."""

import functools
import site
import sysconfig
from pathlib import Path
from typing import Any

import jax

_OURS = Path(__file__).parents[2]
_LIBRARIES = (
    str(_OURS),
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
)


@functools.lru_cache(maxsize=1024)
def _is_library(file: str) -> bool:
    return file.startswith("<frozen") or any(Path(file).is_relative_to(x) for x in _LIBRARIES)


def location(equation: Any) -> str:
    """FILE:LINE of the innermost call outside Flax and other installed packages, or nothing."""
    traceback = equation.source_info.traceback
    for code, instruction in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if code.co_filename.startswith(str(_OURS / "frontend" / "jax_import")):
            break  # further out is only the call of `from_jax`
        if not _is_library(code.co_filename):
            return f"{code.co_filename}:{traceback.code_addr2line(code, instruction)}"
    return ""


def is_part_of_jax(closed: Any) -> bool:
    """JAX keeps such a function's jaxpr, with the lines of whoever called it first."""
    file = getattr(closed, "jaxpr", closed).debug_info.func_filename
    return bool(file) and Path(file).is_relative_to(Path(jax.__file__).parent)
