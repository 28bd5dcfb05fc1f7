"""Changes of shape, joins and indices."""

from jaxgraph.frontend.jax_import.rules.registry import FLOATS, Site, rule
from jaxgraph.graph import DType, Tensor


@rule("copy", "copy_p", "stop_gradient", "name")
def identity(site: Site, x: Tensor) -> Tensor:
    return x


@rule("reshape", "squeeze")
def reshape(site: Site, x: Tensor) -> Tensor:
    if "new_sizes" in site.params and site.params["dimensions"]:
        x = site.emit.transpose(x, site.params["dimensions"])
    return site.emit.reshape(x, site.shape)


@rule("transpose")
def transpose(site: Site, x: Tensor) -> Tensor:
    return site.emit.transpose(x, site.params["permutation"])


@rule("broadcast_in_dim")
def broadcast(site: Site, x: Tensor) -> Tensor:
    places = site.params["broadcast_dimensions"]
    if x.rank:
        sizes = dict(zip(places, x.shape, strict=True))
        x = site.emit.transpose(x, sorted(range(x.rank), key=places.__getitem__))
        x = site.emit.reshape(x, [sizes.get(axis, 1) for axis in range(len(site.shape))])
    return site.emit.broadcast(x, site.shape)


@rule("tile")
def tile(site: Site, x: Tensor) -> Tensor:
    pairs = list(zip(site.params["reps"], x.shape, strict=True))
    once = site.emit.reshape(x, [size for _, own in pairs for size in (1, own)])
    repeated = site.emit.broadcast(once, tuple(int(size) for pair in pairs for size in pair))
    return site.emit.reshape(repeated, site.shape)


@rule("concatenate")
def concatenate(site: Site, *parts: Tensor) -> Tensor:
    return site.emit.op("Concat", *parts, to=site.types[0], axis=site.params["dimension"])


@rule("stack")
def stack(site: Site, *parts: Tensor) -> Tensor:
    axis, shape = site.params["axis"], parts[0].shape
    rows = [site.emit.reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in parts]
    return site.emit.op("Concat", *rows, to=site.types[0], axis=axis)


@rule("iota")
def iota(site: Site) -> Tensor | None:
    if site.dtype not in (DType.s32, DType.s64, *FLOATS):
        return None
    emit, axis = site.emit, site.params["dimension"]
    line = tuple(size if n == axis else 1 for n, size in enumerate(site.shape))
    index = emit.op("GenIndex", emit.constant(0, DType.s32, line), to=(DType.s32, line), axis=axis)
    if site.dtype != DType.s32:
        kind = "TypeCast" if site.dtype.is_float else "Convert"
        index = emit.elementwise(kind, index, dtype=site.dtype)
    return emit.broadcast(index, site.shape)
