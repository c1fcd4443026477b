"""Runs a report. cli/report.c has checked the options, and passes them by position."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import signal
import sys
import tempfile
from typing import IO, Iterator

from report import page, stats, traces
from report.inputs import BadInput, Inputs, warn

SYSTEM_PYTHON = "/usr/bin/python3"
NO_PLOTS = ("There are no plots, because matplotlib is missing; install python3-matplotlib, or set "
            "STAGEFS_PYTHON to a Python that has it.")


@contextlib.contextmanager
def output(path: str, inputs: Inputs) -> Iterator[IO[str]]:
    """A file that appears whole or not at all, and never in the place of an input."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "w", encoding="utf-8") as file:
                yield file
            return
        target = os.path.realpath(path)
        with tempfile.TemporaryDirectory(prefix=".stagefs-", dir=os.path.dirname(target)) as near:
            with open(os.path.join(near, "draft"), "w", encoding="utf-8") as file:
                yield file
            if inputs.has(target):
                raise BadInput(f"{path} is one of the inputs; write to another file")
            os.replace(file.name, target)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None


def read(paths: list[str], merged: str) -> Inputs:
    inputs = Inputs()
    with contextlib.ExitStack() as stack:
        if merged:
            inputs.merger = traces.Merger(stack.enter_context(output(merged, inputs)))
        for path in paths:
            inputs.add(path)
        if inputs.merger:
            if not inputs.traces:
                raise BadInput("--merge found no trace among the inputs; --trace records one")
            inputs.merger.finish()
    return inputs


def has_matplotlib() -> bool:
    """Distributions install it for their own Python, which need not be the first on PATH."""
    if importlib.util.find_spec("matplotlib"):
        return True
    if not os.environ.get("STAGEFS_PYTHON") and os.path.exists(SYSTEM_PYTHON):
        os.execve(SYSTEM_PYTHON, [SYSTEM_PYTHON, *sys.argv],
                  {**os.environ, "STAGEFS_PYTHON": SYSTEM_PYTHON})
    return False


def report(html: str, plot_directory: str, merged: str, as_json: str, paths: list[str]) -> None:
    can_plot = bool(html or plot_directory) and has_matplotlib()
    if plot_directory and not can_plot:
        raise BadInput(NO_PLOTS)
    inputs = read(paths, merged)
    if as_json and not inputs.stats:
        raise BadInput("--json found no counters among the inputs; --stats saves them")
    drawn = {}
    if can_plot:
        from report import plots
        drawn = plots.draw(inputs)
    if plot_directory:
        with contextlib.suppress(OSError):
            os.makedirs(plot_directory)
        for name, svg in drawn.items():
            with output(os.path.join(plot_directory, f"{name}.svg"), inputs) as file:
                file.write(svg)
    if html:
        with output(html, inputs) as file:
            file.write(page.render(inputs, drawn, "" if can_plot else NO_PLOTS))
        warn(f"wrote {html}" + ("" if can_plot else f". {NO_PLOTS}"))
    if as_json:
        print(json.dumps(stats.summary(inputs.stats), indent=2))
    elif html != "/dev/stdout":
        for sentence in page.stats_sentences(inputs.stats):
            print(sentence)


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        html, plot_directory, merged, as_json, *paths = sys.argv[1:]
        report(html, plot_directory, merged, as_json, paths)
    except BadInput as error:
        warn(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
