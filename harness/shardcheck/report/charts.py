"""The geometry of the loss curves and the memory timeline. The templates turn it into SVG."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardcheck.data.memory import PARTS, Memory, Moment, Part
from shardcheck.report.model import Report

WIDTH, HEIGHT = 880, 220
LEFT, RIGHT, TOP, BOTTOM = 64, WIDTH - 12, 14, HEIGHT - 26
MOST_DOTS = 40
CHARACTER_WIDTH = 6.7
"""An estimate for the charts' font, in SVG units, to decide whether a label fits."""


@dataclass(frozen=True)
class Scale:
    """Maps the values from `low` to `high` onto the coordinates from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, label: Callable[[float], str], finest: float = 0) -> dict[float, str]:
        """Labels of a few round values, by their coordinates."""
        rough = max((self.high - self.low) / 7, finest) or 1
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
        indices = range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)
        return {self(index * gap): label(index * gap) for index in indices}


@dataclass(frozen=True)
class Curve:
    path: str
    """The `d` attribute of an SVG path."""
    dots: list[tuple[float, float, str]]
    """The x, y and tooltip of each step."""
    gaps: list[float]
    """The x of each step at which the loss is not finite."""


@dataclass(frozen=True)
class LossChart:
    fsdp: Curve
    reference: Curve
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]


def loss_chart(report: Report) -> LossChart:
    curves = (report.fsdp_loss, report.reference_loss)
    values = [_drawable(loss) for loss in itertools.chain(*curves) if loss is not None] or [0.0]
    low, high = min(values), max(values)
    margin = max((high - low) / 12, abs(high) / 1000, 1e-9)
    x = Scale(1, max(map(len, curves)), LEFT + 12, RIGHT - 12)
    y = Scale(low - margin, high + margin, BOTTOM, TOP)
    fsdp, reference = (_curve(curve, x, y) for curve in curves)
    return LossChart(fsdp, reference, x.ticks("{:.0f}".format, 1), y.ticks("{:.5g}".format))


def _curve(losses: Sequence[float | None], x: Scale, y: Scale) -> Curve:
    path, dots, gaps = [], [], []
    for step, (before, loss) in enumerate(itertools.pairwise([None, *losses]), 1):
        if loss is None:
            gaps.append(x(step))
        else:
            height = y(_drawable(loss))
            path.append(f"{'M' if before is None else 'L'}{x(step)},{height}")
            dots.append((x(step), height, f"step {step}: {loss:.7g}"))
    return Curve("".join(path), dots if len(dots) <= MOST_DOTS else [], gaps)


def _drawable(loss: float) -> float:
    """Clamps a huge loss, so that computing the range of the axis cannot overflow."""
    return max(-1e300, min(loss, 1e300))


@dataclass(frozen=True)
class Timeline:
    areas: dict[Part, str]
    """The outline of each part, stacked on those before it."""
    phases: list[tuple[float, float, str]]
    """The first x, the last x and the label of each phase."""
    peak: tuple[float, float]
    """The x and y of the peak's marker."""
    limit: float | None
    """The y of the limit's line, if it is drawn."""
    y_ticks: dict[float, str]


def memory_timeline(memory: Memory) -> Timeline:
    moments = memory.timeline
    highest = max(*(moment.total for moment in moments), memory.peak_bytes, 1)
    # A limit far above the peak would flatten the drawing.
    limit = memory.limit_bytes if (memory.limit_bytes or math.inf) < 4 * highest else None
    power = min(int(math.log(highest, 1024)), 3)
    unit, unit_name = 1024**power, ("B", "KiB", "MiB", "GiB")[power]
    x = Scale(0, len(moments), LEFT, RIGHT)
    y = Scale(0, max(highest, limit or 0) * 1.08 / unit, BOTTOM, TOP)

    areas: dict[Part, str] = {}
    floor = [0.0] * len(moments)
    for part in PARTS:
        heights = [moment.parts.get(part, 0) / unit for moment in moments]
        top = [base + height for base, height in zip(floor, heights, strict=True)]
        if top != floor:
            areas[part] = " ".join([*_stairs(top, x, y), *reversed(_stairs(floor, x, y))])
        floor = top
    nearest = min(range(len(moments)), key=lambda index: _distance(moments[index], memory.peak))
    return Timeline(
        areas,
        _phases(moments, x),
        peak=(x(nearest + 0.5), y(memory.peak_bytes / unit)),
        limit=y(limit / unit) if limit else None,
        y_ticks=y.ticks(lambda value: f"{value:g} {unit_name}"),
    )


def _distance(moment: Moment, other: Moment) -> tuple[bool, int]:
    """A sort key: moments of the same step and phase first, and then the closest in size."""
    return (moment.step, moment.phase) != (other.step, other.phase), abs(moment.total - other.total)


def _stairs(heights: Sequence[float], x: Scale, y: Scale) -> list[str]:
    """The SVG points of a step function: the left and the right end of each stair."""
    points = []
    for index, height in enumerate(heights):
        points += [f"{x(index)},{y(height)}", f"{x(index + 1)},{y(height)}"]
    return points


def _phases(moments: Sequence[Moment], x: Scale) -> list[tuple[float, float, str]]:
    phases, start = [], 0
    for (step, phase), run in itertools.groupby(moments, lambda each: (each.step, each.phase)):
        end = start + len(list(run))
        names = (f"{phase} {step}" if step else phase, phase, f"{phase[:3]}.")
        fitting = (name for name in names if len(name) * CHARACTER_WIDTH <= x(end) - x(start))
        phases.append((x(start), x(end), next(fitting, "")))
        start = end
    return phases
