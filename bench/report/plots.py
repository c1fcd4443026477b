"""The plots, as SVG. The only module that needs matplotlib."""

from __future__ import annotations

import io
import statistics
import warnings
from collections import defaultdict
from typing import Any, Sequence

import matplotlib
import numpy
from matplotlib.figure import Figure

from report import stats, tasks
from report.inputs import Inputs, shown
from report.results import Result
from report.traces import Trace

BLUE, ORANGE, RED, GREY = "#2a6fb0", "#d9822b", "#c0392b", "#8a949e"
COLOURS = [BLUE, ORANGE, "#3a9a5c", "#8e5bb5", "#c9a400", "#2aa7b0", GREY]
TASK_STYLES = {"done": (BLUE, ""), "straggler": (ORANGE, "o"), "failed": (RED, "x")}
BINS = 120
QUEUE_BINS = 600
MOST_VECTORS = 2000  # more tasks than this are drawn as a picture

matplotlib.rcdefaults()
matplotlib.rcParams.update({
    "svg.fonttype": "none", "font.size": 10, "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True,
    "axes.formatter.useoffset": False, "grid.color": "#e3e6e9", "legend.frameon": False,
    "axes.titlelocation": "left", "axes.titlesize": 11})
# The browser draws the text, with its own fonts.
warnings.filterwarnings("ignore", "Glyph .* missing")


def literal(text: str) -> str:
    """Text that matplotlib will not take for a formula."""
    return shown(text[:40]).replace("$", r"\$")


def panels(height: float, rows: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=(9, height), constrained_layout=True)
    return figure, figure.subplots(rows, sharex=True, squeeze=False)[:, 0]


def legend(axes: Any) -> None:
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def as_svg(figure: Figure, name: str) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": name}):
        figure.savefig(text, format="svg", dpi=144,
                       metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg"):]


def requests_by_kind(result: Result) -> Figure:
    sides = result.requests or result.rpcs
    kinds = stats.kinds(sides)
    figure, (axes,) = panels(1 + 0.36 * len(kinds))
    for side, label, colour, shift in zip(sides, ("direct", "through stagefs"), (GREY, BLUE),
                                          (-0.2, 0.2)):
        counts = [side.by_kind[kind] for kind in kinds]
        bars = axes.barh(numpy.arange(len(kinds)) + shift, counts, 0.4, color=colour,
                         label=f"{label}: {side.totals['total']:,} in all")
        axes.bar_label(bars, [f"{count:,}" for count in counts], padding=3, fontsize=8)
    axes.set_yticks(range(len(kinds)))
    axes.set_yticklabels([literal(kind) for kind in kinds])
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("Requests that reached the origin")
    axes.legend(loc="lower right")
    return figure


def extent(traces: list[Trace]) -> tuple[float, float]:
    series: list[Sequence[float]] = []
    series += [starts for trace in traces for starts in trace.starts.values()]
    series += [moments for trace in traces for moments, _ in trace.queues.values()]
    ends = [end for each in series for end in (min(each), max(each))]
    first, last = min(ends), max(ends)
    span = max(last - first, 1e-3)
    return first, span


def rates(traces: list[Trace], category: str, first: float, span: float) -> dict[str, Any]:
    """Spans begun per second in each bin, by name; the rare names are gathered."""
    found: dict[str, Any] = defaultdict(lambda: numpy.zeros(BINS))
    for trace in traces:
        for (its_category, name), starts in trace.starts.items():
            if its_category == category:
                counts, _ = numpy.histogram(numpy.asarray(starts) - first, BINS, (0, span))
                found[name] += counts * BINS / span
    names = sorted(found, key=lambda name: -float(found[name].sum()))
    if len(names) <= len(COLOURS):
        return {name: found[name] for name in names}
    common, rare = names[:len(COLOURS) - 1], names[len(COLOURS) - 1:]
    return {**{name: found[name] for name in common}, "other": sum(found[name] for name in rare)}


def requests_over_time(traces: list[Trace]) -> Figure | None:
    first, span = extent(traces)
    titles = {"request": "Served on the nodes", "origin": "Sent to the origin"}
    shown_rates = {title: found for category, title in titles.items()
                   if (found := rates(traces, category, first, span))}
    if not shown_rates:
        return None
    figure, all_axes = panels(0.5 + 2.2 * len(shown_rates), len(shown_rates))
    for axes, (title, found) in zip(all_axes, shown_rates.items()):
        axes.stackplot(numpy.linspace(0, span, BINS + 1),
                       [numpy.append(each, each[-1]) for each in found.values()],
                       labels=[literal(name) for name in found], colors=COLOURS, step="post",
                       linewidth=0)
        axes.set(title=title, ylabel="Requests per second", xlim=(0, span))
        axes.grid(axis="y")
        legend(axes)
    all_axes[-1].set_xlabel("Seconds since the first event")
    return figure


def queue_peaks(traces: list[Trace], name: str, first: float, span: float) -> Any:
    """The greatest length in each bin, summed over the nodes."""
    moments, changes = (
        numpy.concatenate([trace.queues[name][part] for trace in traces if name in trace.queues])
        for part in (0, 1))
    order = numpy.argsort(moments, kind="stable")
    lengths = numpy.append(0, numpy.cumsum(changes[order]))
    bins = ((moments[order] - first) / span * QUEUE_BINS).astype(int)
    peaks = lengths[numpy.searchsorted(bins, numpy.arange(QUEUE_BINS + 1))]
    numpy.maximum.at(peaks, bins, lengths[1:])
    return peaks


def queues(traces: list[Trace]) -> Figure | None:
    names = sorted({name for trace in traces for name in trace.queues})[:len(COLOURS)]
    if not names:
        return None
    first, span = extent(traces)
    figure, all_axes = panels(0.5 + 1.5 * len(names), len(names))
    for axes, name, colour in zip(all_axes, names, COLOURS):
        axes.fill_between(numpy.linspace(0, span, QUEUE_BINS + 1),
                          queue_peaks(traces, name, first, span), step="post", color=colour)
        axes.set(title=literal(name), ylabel="Length", xlim=(0, span), ylim=(0, None))
        axes.yaxis.get_major_locator().set_params(integer=True)
        axes.grid(axis="y")
    all_axes[-1].set_xlabel("Seconds since the first event")
    return figure


def timeline(found: list[tasks.Task]) -> Figure:
    ordered = sorted(found, key=lambda task: task.start)
    limit = tasks.straggler_limit(found)
    groups: dict[str, list[tuple[int, float, float]]] = defaultdict(list)
    for row, task in enumerate(ordered, 1):
        start = task.start - ordered[0].start
        group = "straggler" if task.seconds > limit else "done"
        group = group if task.outcome == "done" else "failed"
        groups[group].append((row, start, start + task.seconds))
    figure, (axes,) = panels(4)
    for group, (colour, marker) in TASK_STYLES.items():
        if groups[group]:
            rows, starts, ends = zip(*groups[group])
            many = len(rows) > MOST_VECTORS
            axes.hlines(rows, starts, ends, colour, linewidth=min(4, max(0.7, 160 / len(found))),
                        label=f"{group}: {len(rows):,}", rasterized=many)
            if marker:
                axes.plot(ends, rows, marker, color=colour, markersize=5, rasterized=many)
    axes.set(xlabel="Seconds since the first task began", ylabel="Tasks, by start")
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.grid()
    legend(axes)
    return figure


def stages(times: dict[str, list[float]]) -> Figure:
    figure, (axes,) = panels(1 + 0.3 * len(times))
    rows = range(len(times))
    axes.barh(rows, [1000 * statistics.fmean(each) for each in times.values()], 0.6, color=BLUE,
              label="mean")
    axes.plot([1000 * each[len(each) * 95 // 100] for each in times.values()], rows, "|",
              color=ORANGE, markersize=12, markeredgewidth=2, label="95th percentile")
    axes.set_yticks(rows)
    axes.set_yticklabels([literal(stage) for stage in times])
    axes.invert_yaxis()
    axes.set_xlabel("Milliseconds per task")
    axes.grid(axis="x")
    legend(axes)
    return figure


def draw(inputs: Inputs) -> dict[str, str]:
    """Every plot for which there is data, by name."""
    figures: dict[str, Figure | None] = {
        f"bench-{number}": requests_by_kind(result)
        for number, result in enumerate(inputs.results, 1) if result.requests or result.rpcs}
    if any(trace.starts or trace.queues for trace in inputs.traces):
        figures.update(requests=requests_over_time(inputs.traces), queues=queues(inputs.traces))
    if inputs.tasks:
        figures["tasks"] = timeline(inputs.tasks)
    if times := tasks.stage_times(inputs.tasks):
        figures["stages"] = stages(times)
    return {name: as_svg(figure, name) for name, figure in figures.items() if figure}
