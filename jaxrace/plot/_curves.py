"""A metric against steps, or against what they cost."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxrace._result import lookup, ranking, schema
from jaxrace._result.names import Cost
from jaxrace._values import cell
from jaxrace.plot import _scales
from jaxrace.plot._scales import Axis
from jaxrace.plot._style import (
    Canvas,
    Panels,
    Racer,
    divergence,
    end_mark,
    progress,
    subject,
    varies,
)
from jaxrace.plot._window import held
from jaxrace.plot._words import Words

# How far above the start a curve may stretch a logarithmic axis.
_HEADROOM = 1e3
# matplotlib simplifies long lines but not filled areas.
_MOST_BAND_POINTS = 2000
# The error of a computed loss, in units of its last place.
_ROUNDING = 8


def spent(data: xr.Dataset, racer: Racer, x: str, cost: Callable[[int], Cost]) -> np.ndarray:
    """What one configuration had spent at each recorded step, up to the one at which it ended."""
    steps, last = data["step"].values, schema.steps_taken(data)[0, racer.position].max()
    steps = np.minimum(steps[: steps.searchsorted(last) + 1], last)
    if x == "step" or (x == "gradient_evaluations" and x not in data):
        return steps
    if x == "examples":
        if not (batch := schema.by_problem(data, "examples_a_step")[0]):
            raise ValueError('x="examples" needs a problem on data, raced by jaxrace 0.2 or later.')
        return steps * batch
    if x in Cost._fields:
        values = steps * getattr(cost(racer.position), x)
    elif x == "gradient_evaluations":
        counts = data.get("evaluations_so_far", data["loss"] * np.nan).values[racer.position]
        values = _spread_so_far(counts[:, : len(steps)], None, 1)[1]
    else:
        raise lookup.unknown("x", x, ["step", "examples", "gradient_evaluations", *Cost._fields])
    if np.isnan(values[-1]) and data["diverged_at"].values[racer.position].min() < 0:
        raise ValueError(
            f"The {x} of {racer.name!r} were not counted, since they depend on its values. Leave "
            'it out with entries=, or use x="seconds".'
        )
    return values


class Gap(NamedTuple):
    """The value that curves are measured from, and what it is if the user did not give it."""

    origin: float
    remark: str = ""

    @classmethod
    def of(
        cls, data: xr.Dataset, metric: str, gap: object, minimum: Callable[[], float | None]
    ) -> "Gap":
        if isinstance(gap, str) and gap == "best":
            sign, values = ranking.sign(data, metric), data[metric].values
            best = (np.min if sign > 0 else np.max)(
                values, where=np.isfinite(values), initial=sign * np.inf
            )
            if not np.isfinite(best):
                raise ValueError(f"No run has a finite {metric}, so there is no best.")
            return cls(float(best), "the best of any run")
        if isinstance(gap, str) and gap == "minimum":
            if metric != "loss" or (least := minimum()) is None:
                raise ValueError(
                    f"The least {metric} is not known here: that takes the loss of a function of "
                    "one or two coordinates with a `minimum=`, in a result that was not loaded. "
                    'Pass the value itself, such as gap=0, or gap="best".'
                )
            return cls(least, "the minimum")
        number = np.asarray(gap)
        if number.shape or number.dtype.kind not in "iuf" or not np.isfinite(number):
            raise ValueError(f'`gap` must be a finite number, "minimum" or "best", not {gap!r}.')
        return cls(float(number))

    def from_costs(self, costs: np.ndarray, sign: int, dtype: np.dtype) -> np.ndarray:
        gaps = costs - sign * self.origin
        # A run that rounding took past the minimum has arrived, and must not cost the log scale.
        rounding = _ROUNDING * np.finfo(np.result_type(dtype, np.float32)).eps * abs(self.origin)
        return np.where((gaps < 0) & (gaps >= -rounding), 0, gaps)

    def label(self, metric: str, sign: int) -> str:
        size = cell(abs(self.origin), 6)
        if sign < 0:
            text = f"{'−' * (self.origin < 0)}{size} − {metric}"
        else:
            text = f"{metric} {'+' if self.origin < 0 else '−'} {size}"
        return f"gap to {self.remark}\n{text}" if self.remark else text


def draw(
    data: xr.Dataset,
    racers: Sequence[Racer],
    x: str,
    places: Sequence[np.ndarray],
    metric: str,
    gap: Gap | None,
    band: tuple[float, float] | None,
    panels: bool,
    ax: Panels | None,
    words: Words,
) -> Axes | np.ndarray:
    sign, ylabel = ranking.sign(data, metric), metric
    runs = (data.variables[metric][racer.position].values for racer in racers)
    costs = np.stack([_spread_so_far(run, band, sign) for run in runs])
    if gap is not None:
        costs, ylabel = gap.from_costs(costs, sign, data[metric].dtype), gap.label(metric, sign)
        sign = 1
    axis = fit_axis(data, metric, costs, sign)
    shading = _scales.shading(data, band)

    canvas = Canvas(ax, len(racers), panels, (6.6, 4.6), words)
    every = np.concatenate(places)
    for axes in canvas.axes:
        prepare(axes, np.array([np.nanmin(every), np.nanmax(every)]), axis, x != "seconds")
    for racer, axes, cost, at in zip(racers, canvas.of_racer, costs, places, strict=True):
        # A watched value has none at step 0, nor a resumed run at another's new last step.
        known = np.flatnonzero(~np.isnan(cost[1, : len(at)] + 0 * at))
        if shading and len(known):
            _draw_band(
                axes, racer, at[known], sign * cost[:, known], axis, 1 if panels else len(racers)
            )
        Curve(axes, racer).show(at[known], sign * cost[1, known], axis)

    title = subject(data)
    if varies(data):
        title = f"{title}\nmedian of {data.sizes['seed']:,} seeds{shading}".lstrip()
    diverged_at = data["diverged_at"].values
    remarks = [
        "; ".join(
            filter(None, [divergence(diverged_at[racer.position]), progress(data, racer.position)])
        )
        or (
            "no values"
            if np.isnan(end)
            else ""
            if axis.bottom <= end <= axis.top
            else f"ends off the scale, at {end:.3g}"
        )
        for racer, end in zip(racers, sign * costs[:, 1, -1], strict=True)
    ]
    return canvas.finish(racers, remarks, title=title, xlabel=x, ylabel=ylabel)


def _spread_so_far(runs: np.ndarray, band: _scales.Band, sign: int) -> np.ndarray:
    """The band and median of (seed, step) values, at each step over the seeds that got there."""
    if not np.isnan(runs).any():
        return _scales.spread(runs, band, sign, axis=0)
    counts, ordered = (~np.isnan(runs)).sum(axis=0), np.sort(runs, axis=0)  # NaN sorts last
    costs = np.full((3, runs.shape[1]), np.nan)
    for count in np.unique(counts[counts > 0]):
        costs[:, counts == count] = _scales.spread(ordered[:count, counts == count], band, sign, 0)
    return costs


def prepare(ax: Axes, steps: np.ndarray, axis: Axis, is_whole: bool = True) -> None:
    axis.apply(ax)
    margin = 0.02 * (steps[-1] - steps[0] or 1)
    ax.set_xlim(steps[0] - margin, steps[-1] + margin)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=is_whole, steps=[1, 2, 5, 10]))


class Curve:
    """One racer's line and the mark at its end, which can be shown again with other values."""

    def __init__(self, ax: Axes, racer: Racer) -> None:
        self._ax, self._racer = ax, racer
        (self._line,) = ax.plot([], [], label=racer.name, **racer.line())
        self._mark = end_mark(ax, zorder=4)
        self.artists = [self._line, self._mark]

    def show(self, steps: np.ndarray, values: np.ndarray, axis: Axis) -> None:
        count = len(np.trim_zeros(~np.isnan(values), "b"))  # An unfinished run ends early.
        steps, values = steps[:count], values[:count]
        self._line.set_data(steps, axis.drawable(values))
        if not count:
            self._mark.set_data([], [])
            return
        self._mark.set_data(*np.c_[_end(self._ax, steps, values, axis)].T)
        self._mark.set(**self._racer.dot() if axis.is_sound(values[-1]) else self._racer.cross())


def _draw_band(
    ax: Axes, racer: Racer, steps: np.ndarray, curves: np.ndarray, axis: Axis, among: int
) -> None:
    stride = -(-len(steps) // _MOST_BAND_POINTS)
    shown = np.union1d(np.arange(0, len(steps), stride), [len(steps) - 1])
    axis.shade(ax, steps[shown], curves[:, shown], racer.colour, among)


def _end(ax: Axes, steps: np.ndarray, curve: np.ndarray, axis: Axis) -> tuple[float, float]:
    """The end of a curve, or else the point at which it last crossed the edge of the picture."""
    if np.isinf(curve[-1]) and axis.is_sound(curve[-1]):
        return steps[-1], axis.drawable(curve[-1:])[0]
    visible = np.flatnonzero((curve >= axis.bottom) & (curve <= axis.top))
    after = min(int(visible[-1]) + 1, len(steps) - 1) if len(visible) else 0
    edge = np.clip(curve[after], axis.bottom, axis.top)
    if after == 0 or edge == curve[after] or np.isinf(curve[after]):
        return steps[after], edge
    with np.errstate(over="ignore"):
        heights = np.array([curve[after - 1], edge, curve[after]])
        inside, crossing, outside = ax.yaxis.get_transform().transform(heights)
    share = (crossing - inside) / (outside - inside)
    return steps[after - 1] + share * (steps[after] - steps[after - 1]), edge


def fit_axis(data: xr.Dataset, metric: str, costs: np.ndarray, sign: int) -> Axis:
    """A scale and limits for (racer, quantile, step) costs that runaway curves do not stretch."""
    costs = held(costs)
    finite = costs[np.isfinite(costs)]
    if not len(finite):
        return Axis("linear", {}, 0, 1, sign)
    if metric in schema.watched_names(data):  # It has no start to be judged by.
        return _scales.fit(finite, float(finite.max()), sign)
    starts = costs[..., 0][np.isfinite(costs[..., 0])]
    start, best = float(starts.max() if len(starts) else finite.min()), float(finite.min())
    if data[metric].attrs["better"] == "unknown":
        # It may rise by design, so whatever ends finite belongs in the picture.
        ends = costs[..., -1]
        start = float(ends[np.isfinite(ends)].max(initial=start))
    ceiling = _scales.ceiling(start, best, sign, _HEADROOM)
    settled = costs[costs[..., -1] <= ceiling]
    worst = float(settled[settled <= ceiling].max(initial=start))
    if not (costs[:, costs.shape[1] // 2, -1] <= ceiling).any():
        worst = ceiling  # Nothing settles, so show how the curves leave.
    return _scales.fit(finite, worst, sign)
