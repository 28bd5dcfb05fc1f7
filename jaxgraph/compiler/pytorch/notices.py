"""Tell the user, once, of each part that PyTorch runs in our place."""

import warnings

_told: set[str] = set()


class FallbackWarning(UserWarning):
    """A part of a compiled module runs in PyTorch."""


def tell(part: str, reason: str) -> None:
    if part not in _told:
        _told.add(part)
        message = f"jaxgraph leaves {part} to PyTorch: {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=2)


def forget() -> None:
    _told.clear()
