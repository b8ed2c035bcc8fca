"""An SVG plot. What would fall on one pixel is drawn once, so that a long run makes a small page."""

import itertools
from collections.abc import Iterable

from ckptkeeper.cli.report.axes import Axis
from ckptkeeper.cli.report.markup import Markup, tag

_LEFT, _RIGHT, _TOP, _BOTTOM = 64.0, 14.0, 12.0, 26.0

Point = tuple[float, float]


class Plot:
    """Each shape has a `kind`: its class in the style sheet, and its key in the legend."""

    def __init__(self, title: str, x: Axis, y: Axis, width: int = 960, height: int = 240) -> None:
        self._title, self._x_axis, self._y_axis, self._width, self._height = title, x, y, width, height
        self._floor = height - _BOTTOM
        self._shapes: dict[object, Markup] = {}
        self._kinds: set[str] = set()
        self._bar_heights: dict[object, float] = {}

    def line(self, kind: str, points: Iterable[Point]) -> None:
        kept: list[Point] = []
        for _, column in itertools.groupby(((self._x(x), self._y(y)) for x, y in points), lambda at: int(at[0])):
            alike = list(column)
            heights = [y for _, y in alike]
            turns = {0, heights.index(min(heights)), heights.index(max(heights)), len(alike) - 1}
            kept += [alike[at] for at in sorted(turns)]
        if kept:
            path = " ".join(f"{x:.1f},{y:.1f}" for x, y in [kept[0], *kept])  # a single point shows as a dot
            self._add(kind, len(self._shapes), tag("polyline", class_=f"line {kind}", points=path))

    def dot(self, kind: str, x: float, y: float, tip: str) -> None:
        cx, cy = self._x(x), self._y(y)
        shape = tag("circle", tag("title", tip), class_=f"dot {kind}", cx=cx, cy=cy, r=4)
        self._add(kind, (cx // 3, cy // 3), shape)

    def bar(self, kind: str, x: float, y: float, count: int, tip: str) -> None:
        """One of `count` bars. Of those that share a pixel, the tallest shows."""
        width = min(16.0, max(1.5, 0.6 * (self._width - _LEFT) / count))
        height, place = max(1.0, self._floor - self._y(y)), int(self._x(x))
        if height > self._bar_heights.get((kind, place), 0):
            self._bar_heights[kind, place] = height
            box = {"x": self._x(x) - width / 2, "y": self._floor - height, "width": width, "height": height}
            self._add(kind, place, tag("rect", tag("title", tip), class_=f"bar {kind}", **box))

    def mark(self, kind: str, x: float, tip: str, *, short: bool = False) -> None:
        """A vertical line, or if `short` a tick on the floor."""
        ends = {"x1": self._x(x), "x2": self._x(x), "y1": self._floor, "y2": self._floor - 9 if short else _TOP}
        shape = tag(
            "g", tag("title", tip), tag("line", class_=f"mark {kind}", **ends), tag("line", class_="hit", **ends)
        )
        self._add(kind, self._x(x) // 2, shape)

    def figure(self, legend: dict[str, str], note: str | None = None) -> Markup:
        """With those entries of `legend` whose kind was drawn."""
        keys = [tag("li", tag("i", class_=kind), text) for kind, text in legend.items() if kind in self._kinds]
        box = f"0 0 {self._width} {self._height}"
        svg = tag("svg", *self._grid(), *self._shapes.values(), viewBox=box, role="img", aria_label=self._title)
        caption = tag("figcaption", tag("h3", self._title), tag("ul", *keys, class_="legend"))
        return tag("figure", caption, svg, note and tag("p", note, class_="note"))

    def _add(self, kind: str, place: object, shape: Markup) -> None:
        self._kinds.add(kind)
        self._shapes[kind, place] = shape

    def _grid(self) -> Iterable[Markup]:
        right = self._width - _RIGHT
        for value, label in self._y_axis.ticks:
            y = self._y(value)
            yield tag("line", class_="grid", x1=_LEFT, x2=right, y1=y, y2=y)
            yield tag("text", label, x=_LEFT - 8, y=y + 4, text_anchor="end")
        yield tag("line", class_="axis", x1=_LEFT, x2=right, y1=self._floor, y2=self._floor)
        for value, label in self._x_axis.ticks:
            x = self._x(value)
            yield tag("line", class_="axis", x1=x, x2=x, y1=self._floor, y2=self._floor + 4)
            yield tag("text", label, x=min(x, self._width - 3.6 * len(label)), y=self._floor + 18, text_anchor="middle")

    def _x(self, value: float) -> float:
        return _LEFT + self._x_axis.share(value) * (self._width - _LEFT - _RIGHT)

    def _y(self, value: float) -> float:
        return self._floor - self._y_axis.share(value) * (self._floor - _TOP)
