"""benchdnn's convolution descriptor, such as `mb2ic3ih224oc64kh7sh2ph3n"stem"`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from jaxgraph.graph import GraphError

_PAIR = re.compile(r"(g|mb|ic|oc|[ioksdp][dhw])([0-9]{1,10})_?")
_DEFAULT_BATCH = 2


@dataclass(frozen=True)
class SpatialAxis:
    """One spatial axis, under the descriptor's letters."""

    i: int  # input size
    o: int  # output size
    k: int  # kernel size
    s: int  # stride
    p: int  # leading pad
    d: int  # dilation; 0 is dense

    @property
    def extent(self) -> int:
        return (self.k - 1) * (self.d + 1) + 1

    def trailing_pad(self, deconv: bool) -> int:
        """What the other sizes leave for the far end. Negative where part of it is never read."""
        large, small = (self.o, self.i) if deconv else (self.i, self.o)
        return (small - 1) * self.s + self.extent - large - self.p


@dataclass(frozen=True)
class Descriptor:
    mb: int
    ic: int
    oc: int
    axes: tuple[SpatialAxis, ...]  # depth, height, width: the last one to three of them
    g: int | None = None  # None where it was not written
    name: str = ""
    deconv: bool = False

    @property
    def groups(self) -> int:
        return self.g or 1

    @property
    def taps(self) -> int:
        return math.prod(axis.k for axis in self.axes)

    def text(self, canonical: bool = False) -> str:
        """The descriptor as benchdnn prints it; `canonical` omits nothing."""
        lettered = list(zip("dhw"[-len(self.axes) :], self.axes, strict=True))
        if len(set(self.axes)) == 1 and not canonical:
            lettered = lettered[:1]

        def sizes(key: str, unless_all: int | None = None) -> str:
            if not canonical and all(getattr(axis, key) == unless_all for axis in self.axes):
                return ""
            return "".join(f"{key}{letter}{getattr(axis, key)}" for letter, axis in lettered)

        return "".join(
            [
                f"g{self.groups}" if canonical or self.g else "",
                f"mb{self.mb}" if canonical or self.mb != _DEFAULT_BATCH else "",
                f"ic{self.ic}{sizes('i')}oc{self.oc}{sizes('o')}{sizes('k')}",
                f"{sizes('s', unless_all=1)}{sizes('p')}{sizes('d', unless_all=0)}",
                f"n{self.name}" if self.name else "",
            ]
        )


def looks_like_descriptor(word: str) -> bool:
    return re.fullmatch(rf"(?:{_PAIR.pattern}){{3,}}(?:n.*)?", word) is not None


def parse_descriptor(text: str, *, deconv: bool = False) -> Descriptor:
    keys: dict[str, int] = {}
    position = 0
    while match := _PAIR.match(text, position):
        keys[match[1]] = int(match[2])
        position = match.end()
    rest = text[position:]
    if rest and not rest.startswith("n"):
        raise GraphError(
            f"cannot read the descriptor from {rest!r} on",
            hint='a descriptor looks like mb2ic3ih224oc64kh7sh2ph3n"stem"',
        )
    for key in ("ic", "oc"):
        if key not in keys:
            raise GraphError(f"the descriptor lacks {key}")
    groups = keys.get("g", 1)
    if groups == 0 or keys["ic"] % groups or keys["oc"] % groups:
        raise GraphError(f"g{groups} does not divide both ic{keys['ic']} and oc{keys['oc']}")
    return Descriptor(
        mb=keys.get("mb", _DEFAULT_BATCH),
        ic=keys["ic"],
        oc=keys["oc"],
        axes=tuple(_axis(keys, letter, deconv) for letter in _letters(keys)),
        g=keys.get("g"),
        name=rest[1:],
        deconv=deconv,
    )


def _letters(keys: dict[str, int]) -> str:
    """Whose keys describe each axis: a square or a cube repeats its first letter."""
    used = "".join(x for x in "dhw" if any(key + x in keys for key in "ioksdp"))
    letters = {"w": "w", "h": "hh", "hw": "hw", "d": "ddd", "dhw": "dhw"}.get(used)
    if letters is None:
        raise GraphError(
            "the descriptor's spatial keys fit no rank",
            hint="use w for 1-D, h or h and w for 2-D, d or all three for 3-D",
        )
    return letters


def _axis(keys: dict[str, int], letter: str, deconv: bool) -> SpatialAxis:
    i, o, k, s, p, d = (keys.get(key + letter) for key in "iokspd")
    if not i or not k:
        raise GraphError(f"the descriptor needs i{letter} and k{letter}, both above 0")
    if s == 0:
        raise GraphError(f"the stride s{letter} must be above 0")
    s, d = s or 1, d or 0
    extent = (k - 1) * (d + 1) + 1
    if not o:
        p = p or 0
        o = (i - 1) * s + extent - 2 * p if deconv else int((i + 2 * p - extent) / s) + 1
        if o < 1:
            raise GraphError(f"the output size o{letter} comes to {o}")
    elif p is None:
        large, small = (o, i) if deconv else (i, o)
        p = int(((small - 1) * s + extent - large) / 2)
    return SpatialAxis(i=i, o=o, k=k, s=s, p=p, d=d)
