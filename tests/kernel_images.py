"""Random windows and images, for the tests of kernels that slide over them."""

from kernel_harness import ragged


def geometry(rng, rank, dilated=True, kernels=(1, 2, 3, 3, 5)):
    kernel = [rng.choice(kernels) for _ in range(rank)]
    dilations = [rng.choice([1, 1, 1, 2]) if dilated else 1 for _ in kernel]
    attrs = {
        "strides": [rng.choice([1, 1, 2, 3]) for _ in kernel],
        "dilations": dilations,
        "pads_begin": [rng.randrange(size) for size in kernel],
        "pads_end": [rng.randrange(size) for size in kernel],
    }
    most = {1: 900, 2: 40, 3: 9}[rank]
    return (
        kernel,
        attrs,
        [size * gap + ragged(rng, 4, most) for size, gap in zip(kernel, dilations, strict=True)],
    )


def image(b, rng, sizes, channels, layout, dtype=None, planar=True):
    batch = rng.randint(1, 3)
    if layout == "NXC":
        return b.input("x", [batch, *sizes, channels], dtype)
    order = None if planar and rng.random() < 0.5 else (0, *range(2, len(sizes) + 2), 1)
    return b.input("x", [batch, channels, *sizes], dtype, order=order)
