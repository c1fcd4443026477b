"""The HTML page. It loads nothing and runs nothing; all text passes through tag()."""

from __future__ import annotations

import heapq
import html
import statistics
from typing import Iterable, Iterator, Sequence, Union

from report import stats, tasks, traces
from report.inputs import Inputs, shown
from report.results import TIMES, Result

MOST_ROWS = 20
HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>stagefs report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2329; background: #fff;
       max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccd2d8 }
p, h2, td { overflow-wrap: anywhere }
div { overflow-x: auto }
figure { margin: 1rem 0 }
figcaption, summary { font-weight: 600 }
details { margin: .75rem 0 }
summary { cursor: pointer }
svg { width: 100%; min-width: 34rem; height: auto }
table { border-collapse: collapse; margin: .75rem 0 }
th, td { padding: .15rem .75rem; text-align: left; border-bottom: 1px solid #e3e6e9 }
td { min-width: 4.5rem }
.n { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
.bad { color: #b02a1c; font-weight: 600 }
</style></head><body>
<h1>stagefs report</h1>"""

Cell = Union[str, int, float]


def tag(name: str, text: str, style: str = "") -> str:
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{html.escape(shown(text))}</{name}>"


def cell(value: Cell) -> str:
    if isinstance(value, str):
        return tag("td", value)
    return tag("td", f"{value:,}" if isinstance(value, int) else f"{value:,.2f}", "n")


def table(titles: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    listed = list(rows)
    if not listed:
        return ""
    head = "".join(tag("th", title, "" if isinstance(value, str) else "n")
                   for title, value in zip(titles, listed[0]))
    body = "\n".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in listed)
    return f"<div><table><tr>{head}</tr>\n{body}</table></div>"


def folded(title: str, content: str, unfold: bool = False) -> str:
    return content and f"<details{' open' * unfold}>{tag('summary', title)}{content}</details>"


def figure(caption: str, svg: str | None) -> str:
    return f"<figure>{tag('figcaption', caption)}<div>{svg}</div></figure>" if svg else ""


def counts_table(titles: list[str], sides: list[stats.Counts]) -> str:
    return table(["", *titles], ([name, *numbers] for name, numbers in stats.rows(sides)))


def result_section(result: Result, svg: str | None) -> Iterator[str]:
    runs = ["Direct", "Through stagefs"]
    rows: list[Sequence[Cell]] = [[TIMES[key], *each] for key, each in result.times.items()]
    rows += [[title, *(side.totals["total"] for side in sides)] for title, sides in
             (("Requests to the origin", result.requests), ("NFS RPCs", result.rpcs)) if sides]
    if result.requests and result.requests[0].peak_rate:
        rows.append(["Requests in the busiest second",
                     *(side.peak_rate for side in result.requests)])
    yield tag("h2", f"Benchmark: {result.name}")
    yield tag("p", result.setting)
    if result.untouched:
        yield tag("p", "The command never touched the directory, so this says nothing.", "bad")
    yield table(["", *runs], rows)
    if result.requests and result.requests[0].totals["total"]:
        saved = 1 - result.requests[1].totals["total"] / result.requests[0].totals["total"]
        yield tag("p", f"stagefs sent {-saved:.0%} more requests to the origin." if saved < 0 else
                  f"stagefs saved the origin {saved:.0%} of its requests.")
    if result.different:
        yield tag("p", f"The trees differ in {result.different:,} of {result.entries:,} entries.",
                  "bad")
        yield table(["Path", "Difference"], result.differences)
    else:
        yield tag("p", f"Both runs left the same tree ({result.entries:,} entries).")
    yield figure("Origin requests by kind", svg)
    yield folded("Requests by kind", counts_table(runs, result.requests), not svg)
    yield folded("NFS RPCs by kind", counts_table(runs, result.rpcs), not svg)
    yield folded("The directories that cost most through stagefs",
                 table(["Directory", "Requests"], result.directories), True)
    yield folded("Options that would help", table(["Options", "Why"], result.advice), True)


def setting_sentences(files: list[stats.Stats], peak_rate: int) -> Iterator[str]:
    dates = sorted({file.date for file in files if file.date})
    kinds = sorted({file.filesystem for file in files if file.filesystem})
    untouched = sum(file.untouched for file in files)
    if peak_rate:
        yield f"In its busiest second, one mount sent {peak_rate:,} requests."
    if dates:
        yield shown(f"Saved at {' to '.join(dict.fromkeys([dates[0], dates[-1]]))}"
                    + (f"; the origin is on {', '.join(kinds)}." if kinds else "."))
    if untouched:
        yield f"No program touched {plural(untouched, 'mount')}; do the jobs use paths below it?"


def stats_sentences(files: list[stats.Stats]) -> Iterator[str]:
    sums = stats.summary(files)
    if sums["mounts"]:
        yield (f"{plural(sums['mounts'], 'mount')} on {plural(sums['hosts'], 'host')} served "
               f"{sums['absorbed']['total']:,} requests and sent {sums['sent']['total']:,} to the "
               f"origin, of which {sums['sent'].get('changes', 0):,} were changes.")
        yield from setting_sentences(files, sums["sent"].get("peak_rate", 0))
    if sums["meters"]:
        yield f"{plural(sums['meters'], 'meter')} counted {sums['metered']['total']:,} requests."
    if sums["unflushed"]:
        yield f"Unflushed entries at the end: {sums['unflushed']:,}; see 'stagefs recover'."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def stats_section(files: list[stats.Stats]) -> Iterator[str]:
    yield tag("h2", "Counters")
    yield from (tag("p", sentence) for sentence in stats_sentences(files))
    for side, counts in stats.add_up(files).items():
        yield folded(f"Requests {side.replace('absorbed', 'served')}, by kind",
                     counts_table(["Count"], [counts]), side == "sent")
    mounts = sorted((file for file in files if "sent" in file.counts),
                    key=lambda file: (-file.unflushed, -file.counts["sent"].totals["total"]))
    yield folded("Mounts", table(
        ["Host", "Mount point", "Served", "Sent", "Unflushed", "File"],
        ([file.host, file.mountpoint, file.counts["absorbed"].totals["total"],
          file.counts["sent"].totals["total"], file.unflushed, file.name] for file in mounts)),
        len(mounts) <= MOST_ROWS)


def trace_section(found: list[traces.Trace], plots: dict[str, str]) -> Iterator[str]:
    hosts = {host for trace in found for host in trace.hosts.values()}
    spans = traces.span_table(found)
    yield tag("h2", "Traces")
    yield tag("p", f"{plural(sum(row[2] for row in spans), 'span')} in "
                   f"{plural(len(found), 'trace')} from {plural(len(hosts), 'host')}.")
    yield figure("Requests over time", plots.get("requests"))
    yield figure("Fetch and flush queues", plots.get("queues"))
    yield folded("Where the time went", table(
        ["Category", "Name", "Count", "Seconds in all", "Mean, µs", "Longest, ms"],
        ([category, name, count, float(seconds), 1e6 * seconds / count, 1e3 * longest]
         for category, name, count, seconds, longest in spans)), not plots)
    slowest = heapq.nlargest(traces.SLOWEST, (span for trace in found for span in trace.slowest))
    yield folded("The slowest spans", table(
        ["Milliseconds", "Category", "Name", "Path", "Host"],
        ([1e3 * seconds, *rest] for seconds, *rest in slowest)), not plots)


def task_table(title: str, found: list[tasks.Task]) -> str:
    longest = heapq.nlargest(MOST_ROWS, found, key=lambda task: task.seconds)
    return folded(title + f" (the {MOST_ROWS} longest)" * (len(found) > MOST_ROWS), table(
        ["Task", "Seconds", "Longest stage", "Outcome", "Info file"],
        ([task.name, float(task.seconds), task.longest_stage(), task.outcome, task.path]
         for task in longest)), True)


def task_section(found: list[tasks.Task], plots: dict[str, str]) -> Iterator[str]:
    limit = tasks.straggler_limit(found)
    failed = [task for task in found if task.outcome != "done"]
    stragglers = [task for task in found if task.outcome == "done" and task.seconds > limit]
    span = max(task.start + task.seconds for task in found) - min(task.start for task in found)
    yield tag("h2", "Tasks")
    yield tag("p", f"{plural(len(found), 'task')} in {span:,.2f} s; the median took "
                   f"{statistics.median(task.seconds for task in found):,.3f} s. "
                   f"{len(failed):,} failed or did not end. {plural(len(stragglers), 'straggler')}"
                   + (f" took over {limit:,.3f} s." if stragglers else "."))
    yield figure("Tasks sorted by start", plots.get("tasks"))
    yield task_table("Stragglers", stragglers)
    yield task_table("Failed or unfinished", failed)
    yield figure("Time per wrapper stage", plots.get("stages"))
    yield folded("Stages", table(
        ["Stage", "Tasks", "Mean, ms", "Median, ms", "Longest, ms"],
        ([stage, len(each), 1e3 * statistics.fmean(each), 1e3 * statistics.median(each),
          1e3 * each[-1]] for stage, each in tasks.stage_times(found).items())), not plots)


def render(inputs: Inputs, plots: dict[str, str], notice: str) -> str:
    parts = [HEAD, tag("p", notice, "bad") if notice else ""]
    for number, result in enumerate(inputs.results, 1):
        parts += result_section(result, plots.get(f"bench-{number}"))
    if inputs.stats:
        parts += stats_section(inputs.stats)
    if inputs.traces:
        parts += trace_section(inputs.traces, plots)
    if inputs.tasks:
        parts += task_section(inputs.tasks, plots)
    return "\n".join(filter(None, parts)) + "\n</body></html>\n"
