"""Computes the SVG coordinates and the axis ticks of the report's line charts."""

import math
from dataclasses import dataclass

import numpy as np

from bertjob.batch import Array

PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, PLOT_BOTTOM = 56, 500, 12, 232  # within the `viewBox` of report.html
MAX_POINT_COUNT = 400
MAX_TICK_INTERVAL_COUNT = 5  # before the ends of the axis are rounded outward
UNIT_SUFFIXES = {"M": 1e6, "k": 1e3}

type Point = tuple[float, float]  # SVG coordinates
type Tick = tuple[float, str]  # SVG coordinate and label


@dataclass(frozen=True)
class Series:
    """One metric of one run and split."""

    run_index: int
    split: str
    points: Array  # [point_count, 2]: step and value


@dataclass(frozen=True)
class Chart:
    """A line chart in SVG coordinates, with one curve per series."""

    title: str
    curves: list[tuple[Series, list[Point]]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def build_chart(title: str, series_list: list[Series], include_zero: bool) -> Chart:
    """Return the chart of `series_list` by step. Its y axis starts at 0 if `include_zero` is true."""
    points_by_series = [_downsample_points(series.points) for series in series_list]
    steps, values = np.concatenate(points_by_series).T
    step_ticks = _compute_ticks(0, max(steps.max(), MAX_TICK_INTERVAL_COUNT))  # so that every tick is an integer
    value_ticks = _compute_ticks(0 if include_zero else values.min(), values.max())

    def compute_x(step: float) -> float:
        return round(float(np.interp(step, step_ticks[[0, -1]], [PLOT_LEFT, PLOT_RIGHT])), 1)

    def compute_y(value: float) -> float:
        return round(float(np.interp(value, value_ticks[[0, -1]], [PLOT_BOTTOM, PLOT_TOP])), 1)

    curves = [
        (series, [(compute_x(step), compute_y(value)) for step, value in points])
        for series, points in zip(series_list, points_by_series, strict=True)
    ]
    x_ticks = [(compute_x(step), _format_tick(step)) for step in step_ticks]
    y_ticks = [(compute_y(value), _format_tick(value)) for value in value_ticks]
    return Chart(title, curves, x_ticks, y_ticks)


def _downsample_points(points: Array) -> Array:
    """Average consecutive `points`, so that at most `MAX_POINT_COUNT` remain."""
    return np.array([chunk.mean(0) for chunk in np.array_split(points, min(len(points), MAX_POINT_COUNT))])


def _compute_ticks(minimum: float, maximum: float) -> Array:
    """Return two or more ticks that enclose `minimum` and `maximum`, spaced by 1, 2 or 5 times a power of ten."""
    value_range = maximum - minimum or abs(maximum) or 1  # a constant series needs a nonzero range too
    min_interval = value_range / MAX_TICK_INTERVAL_COUNT
    magnitude = 10 ** math.floor(math.log10(min_interval))
    interval = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= min_interval)
    first_index = math.floor(minimum / interval)
    last_index = max(math.ceil(maximum / interval), first_index + 1)
    return np.arange(first_index, last_index + 1) * interval


def _format_tick(value: float) -> str:
    for suffix, unit in UNIT_SUFFIXES.items():
        if abs(value) >= unit:
            return f"{value / unit:.5g}{suffix}"
    return f"{value:.5g}"
