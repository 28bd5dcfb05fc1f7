"""`--stag`, `--wtag`, `--dtag` and `--strides`: oneDNN's ways to give a memory layout."""

import math

from jaxgraph.graph import GraphError, Order, Shape


def data_order(tag: str, rank: int, notes: list[str]) -> Order:
    """Channels come last unless the tag says otherwise."""
    if _is_left_to_us(tag, notes):
        tag = "axb"
    return _order(tag, ("nc" + "dhw"[5 - rank :]) if "n" in tag else "abcde"[:rank])


def grouped_order(tag: str, rank: int, notes: list[str]) -> Order | None:
    """The order of oneDNN's axes of weights: groups, outputs, inputs, then the kernel's."""
    if _is_left_to_us(tag, notes):
        return None
    if "o" in tag:
        return _order(tag if "g" in tag else f"g{tag}", "goi" + "dhw"[5 - rank :])
    if len(tag) > rank or ("x" in tag and "c" in tag):
        return _order(tag, "abcdef"[: rank + 1])
    return (0, *(axis + 1 for axis in _order(tag, "abcde"[:rank])))


def weights_order(grouped: Order, deconv: bool) -> Order:
    """A graph's weights have no axis for groups, and a deconvolution's begin with the inputs."""
    order = tuple(axis - 1 for axis in grouped if axis)
    return tuple(1 - axis if axis < 2 else axis for axis in order) if deconv else order


def tag_of_strides(strides: Shape, shape: Shape, notes: list[str]) -> str:
    text = "x".join(map(str, strides))
    if len(strides) != len(shape):
        raise GraphError(f"the strides {text} do not fit a tensor of rank {len(shape)}")
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    extent = 1
    for axis in reversed(order):
        if shape[axis] > 1:
            if strides[axis] < extent:
                raise GraphError(f"the strides {text} overlap in a tensor of shape {list(shape)}")
            extent = strides[axis] * shape[axis]
    tag = "".join("abcdef"[axis] for axis in order)
    if extent > math.prod(shape):
        notes.append(f"the strides {text} leave gaps, which are closed: the layout is {tag}")
    return tag


def _is_left_to_us(tag: str, notes: list[str]) -> bool:
    if blocked := any(letter.isdigit() for letter in tag):
        notes.append(f"strides cannot describe the blocked layout {tag}, so it counts as `any`")
    return blocked or tag in ("any", "undef")


def _order(tag: str, letters: str) -> Order:
    """`x` stands for the letters that the tag does not name, in their order."""
    spelt = tag.replace("x", "".join(letter for letter in letters if letter not in tag))
    if sorted(spelt) != sorted(letters):
        raise GraphError(
            f"the tag {tag!r} does not fit a tensor with the axes {letters}",
            hint="use any, abx, axb, or a tag that names each axis once",
        )
    return tuple(letters.index(letter) for letter in spelt)
