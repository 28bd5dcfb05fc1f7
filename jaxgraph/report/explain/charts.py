"""The page's two charts: the variants' times, and the roofline."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from jaxgraph.driver.explain.explanation import Explanation
from jaxgraph.driver.explain.roofline import Roofline
from jaxgraph.driver.timing import Timing, ratio
from jaxgraph.report.explain.markup import el, svg
from jaxgraph.report.text import figure, printable

_WIDTH = 440
_BAR_LEFT, _BAR_SPAN, _BAR_ROW = 62, 190, 28
_PLOT_LEFT, _PLOT_TOP, _PLOT_RIGHT, _PLOT_BOTTOM = 52, 8, 420, 228
_BAR_STYLES = {"unfused": "plain", "xla": "xla", "fused": "own"}


def bars(timings: Mapping[str, Timing]) -> Element:
    longest = max(timing.median_ms for timing in timings.values())
    names = [name for name in {**_BAR_STYLES, **timings} if name in timings]
    shapes = []
    for n, name in enumerate(names):
        timing, top = timings[name], n * _BAR_ROW
        length, text = _BAR_SPAN * timing.median_ms / longest, f"{figure(timing.median_ms)} ms"
        if name != "unfused" and "unfused" in timings:
            gain = ratio(timings["unfused"].rounds_ms, timing.rounds_ms)
            text += f", {gain.value:.2f}x"
            if gain.interval:
                text += f" ({gain.interval[0]:.2f}-{gain.interval[1]:.2f})"
        style = f"bar {_BAR_STYLES.get(name, 'plain')}"
        shapes += [
            el("text", printable(name), x=_BAR_LEFT - 8, y=top + 18, text_anchor="end"),
            el("rect", x=_BAR_LEFT, y=top + 4, width=length, height=20, rx=2, class_=style),
            el("text", text, x=_BAR_LEFT + length + 6, y=top + 18),
        ]
    return svg(_WIDTH, len(names) * _BAR_ROW, "time by variant", *shapes, class_="chart")


@dataclass(frozen=True)
class _LogAxis:
    low: int  # powers of ten
    high: int
    start: float  # pixels
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> _LogAxis:
        low, high = math.log10(min(values) / 1.3), math.log10(max(values) * 1.3)
        return cls(math.floor(low), math.ceil(high), start, end)

    def __call__(self, value: float) -> float:
        part = (math.log10(value) - self.low) / (self.high - self.low)
        return self.start + part * (self.end - self.start)

    def ticks(self) -> Iterator[tuple[float, str]]:
        for power in range(self.low, self.high + 1):
            yield self(10.0**power), f"{10.0**power:,g}"


def roofline_plot(explanation: Explanation, device: str, prefix: str) -> Element:
    """A dot for each kernel that does arithmetic. Its area follows its share of the time."""
    fusion, roofline = explanation.fusion, explanation.rooflines[device]
    points = [
        (kernel, standing, kernel.flops / kernel.nbytes)
        for kernel in fusion.kernels
        if fusion.partitions[kernel.partition].device == device
        and (standing := explanation.standing(kernel))
        and kernel.flops
        and kernel.nbytes
    ]
    peaks = list(roofline.gflops.values())
    ridges = [peak / roofline.gbytes_per_s * side for peak in peaks for side in (1 / 10, 3)]
    x = _LogAxis.around([*ridges, *(each for _, _, each in points)], _PLOT_LEFT, _PLOT_RIGHT)
    speeds = [*peaks, 10**x.low * roofline.gbytes_per_s * 1.3]
    y = _LogAxis.around([*speeds, *(s.gflops for _, s, _ in points)], _PLOT_BOTTOM, _PLOT_TOP)

    shapes = [*_grid(x, y), *_roofs(roofline, x, y)]
    for kernel, standing, intensity in points:
        share = explanation.profile.share(kernel.number) if explanation.profile else 0
        title = (
            f"kernel {kernel.number} {kernel.label}: {figure(standing.gflops)} GFLOP/s, "
            f"{standing.fraction:.0%} of the {standing.bound} roof, {share:.0%} of the time"
        )
        place = {"cx": x(intensity), "cy": y(standing.gflops), "r": 2.5 + 8 * math.sqrt(share)}
        dot = el("circle", el("title", title), class_=f"dot {kernel.category}", **place)
        shapes.append(el("a", dot, href=f"#{prefix}kernel-{kernel.number}"))
    return svg(_WIDTH, _PLOT_BOTTOM + 36, f"roofline of {device}", *shapes, class_="chart")


def _grid(x: _LogAxis, y: _LogAxis) -> Iterator[Element]:
    for at, label in x.ticks():
        yield el("path", d=f"M{at:.1f},{y.start} V{y.end}", class_="grid")
        yield el("text", label, x=at, y=y.start + 14, text_anchor="middle", class_="faint")
    for at, label in y.ticks():
        yield el("path", d=f"M{x.start},{at:.1f} H{x.end}", class_="grid")
        yield el("text", label, x=x.start - 5, y=at + 4, text_anchor="end", class_="faint")
    middle = (x.start + x.end) / 2
    yield el("text", "operations per byte", x=middle, y=y.start + 30, text_anchor="middle")
    turned = f"translate(10 {(y.start + y.end) / 2}) rotate(-90)"
    yield el("text", "GFLOP/s", transform=turned, text_anchor="middle")


def _roofs(roofline: Roofline, x: _LogAxis, y: _LogAxis) -> Iterator[Element]:
    bandwidth = roofline.gbytes_per_s
    foot = y(10**x.low * bandwidth)
    for dtype, peak in roofline.gflops.items():
        path = f"M{x.start},{foot:.1f} L{x(peak / bandwidth):.1f},{y(peak):.1f} H{x.end}"
        yield el("path", d=path, class_="roof")
        ridge = {"x": x(peak / bandwidth) - 10, "y": y(peak) + 2}
        yield el("text", f"{dtype} {figure(peak)}", text_anchor="end", **ridge)
    slope = math.degrees(math.atan2(y(10) - y(1), x(10) - x(1)))
    along = f"translate({x.start} {foot:.1f}) rotate({slope:.1f})"
    yield el("text", f"{figure(bandwidth)} GB/s", x=12, y=-5, transform=along)
