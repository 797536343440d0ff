"""The geometry of the report's line charts. The HTML template draws them as SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specjax.bench.measure import Spread
from specjax.bench.tune.results import NumDrafts

_MAX_LABELS = 12


class Mark(NamedTuple):
    """One point of a series: `x` and `y` place its median, and `top` and `bottom` the ends of its range."""

    x: float
    y: float
    top: float
    bottom: float
    column: NumDrafts
    value: Spread


@dataclass(frozen=True)
class Chart:
    """A line chart with an evenly spaced column for each x value, and a y axis that spans `ticks`."""

    columns: list[NumDrafts]
    ticks: list[float]
    series: Sequence[Mapping[NumDrafts, Spread]]

    # The chart is about as wide as a phone's screen, so that its text is not scaled down there.
    width, height = 340, 236
    left, right, top, bottom = 44, 334, 10, 194

    @classmethod
    def of(cls, series: Sequence[Mapping[NumDrafts, Spread]], ticks: list[float]) -> Chart:
        used = {column for values in series for column in values}
        return cls(sorted(used, key=lambda column: math.inf if column == "auto" else column), ticks, series)

    @property
    def pitch(self) -> float:
        """The width of a column."""
        return (self.right - self.left) / len(self.columns)

    @property
    def labels(self) -> list[NumDrafts]:
        """The columns that get a label. They are counted from the right, so automatic N always has one."""
        return self.columns[:: -math.ceil(len(self.columns) / _MAX_LABELS)]

    def x(self, column: NumDrafts) -> float:
        return round(self.left + (self.columns.index(column) + 0.5) * self.pitch, 1)

    def y(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.bottom - share * (self.bottom - self.top), 1)

    def marks(self, index: int) -> list[Mark]:
        """Return the marks of one series, shifted a little sideways so that ranges do not hide each other."""
        count = len(self.series)
        shift = (index - (count - 1) / 2) * min(6, 0.6 * self.pitch / count)
        return [
            Mark(round(self.x(at) + shift, 1), self.y(v.median), self.y(v.high), self.y(v.low), at, v)
            for at, v in self.series[index].items()
        ]


def ticks_around(values: Sequence[float]) -> list[float]:
    """Return a few round numbers that run from below the least value to above the greatest."""
    low, high = min(values) - 0.02, max(values) + 0.02
    rough = max((high - low) / 5, 0.05)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [round(step * i, 2) for i in range(max(math.floor(low / step), 0), math.ceil(high / step) + 1)]
