"""`stagefs report`, and the --stats and --trace files of real mounts that it reads."""

import json
import os
from datetime import datetime, timedelta, timezone
from html.parser import HTMLParser
from pathlib import Path

import pytest

from harness import SOURCE, Node, populate, run, stagefs

pytestmark = pytest.mark.once

MARKUP = '<img src=x onerror="alert(1)">&amp;$^_$'
PYTHON = "/usr/bin/python3"
WORKLOAD = SOURCE / "examples/workload.sh"


class Page(HTMLParser):
    def __init__(self, path="stagefs-report.html"):
        super().__init__()
        self.tags, self.links, self.rows, self.text, self.in_cell = [], [], [], "", False
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        self.in_cell = tag == "td"
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        self.text += data
        if self.in_cell and data.strip():
            self.rows[-1].append(data)


@pytest.fixture
def bare_python(work):
    """A Python that sees no installed package."""
    populate(work, {"python": f'#!/bin/sh\nexec {PYTHON} -S "$@"\n'})
    os.chmod(work / "python", 0o755)
    os.environ["STAGEFS_PYTHON"] = str(work / "python")


def stats(host, absorbed, **sent):
    return json.dumps({
        "format": "stagefs-stats", "version": 1, "host": host, "mountpoint": "/w",
        "absorbed": {"total": absorbed, "by_kind": {"lookup": absorbed}},
        "sent": {"total": sum(sent.values()), "changes": sent.get("create", 0), "by_kind": sent}})


def trace(host, *spans, end="\n]\n"):
    events = [{"ph": "M", "name": "process_name", "pid": 7, "args": {"name": host}}]
    events += [{"ph": "X", "name": "write", "cat": "origin", "pid": 7, "tid": 1, "ts": 1e6 * start,
                "dur": 1e6 * seconds, "args": {"id": 1, "path": path}}
               for start, seconds, path in spans]
    return "[\n" + ",\n".join(map(json.dumps, events)) + end


def info(start, seconds, zone=0, ending="END"):
    first = datetime(2026, 1, 1, tzinfo=timezone.utc).astimezone(timezone(timedelta(hours=zone)))
    stages = [("LOG_START", 0), ("EXECUTE", 0.25), (ending, seconds)]
    return "".join(f"Progress  {first + timedelta(seconds=start + at):%F %T.%f000%z}  {stage}\n"
                   "some other line\n" for stage, at in stages)


def test_real_mounts_on_two_nodes_sum_merge_and_plot(work, origin, mount):
    nodes = [Node("n1"), Node("n2")]
    os.mkdir("out")
    for node in nodes:
        run(WORKLOAD, "prepare", origin / node.name)
        mounted = mount(node=node, profile="swift", stats=work / f"out/{node.name}.stats",
                        trace=work / f"out/{node.name}.trace")
        run(WORKLOAD, "run", mounted.point / node.name, 4, 2, node=node)
        mounted.umount()
    sums = json.loads(stagefs("report", "out", "origin", "--json", "--merge", "all.json", "-o",
                              "page.html", "--plots", "plots").stdout)

    saved = [json.loads(Path(f"out/{node.name}.stats").read_text()) for node in nodes]
    assert (sums["mounts"], sums["hosts"], sums["absorbed"]["by_kind"]["symlink"]) == (2, 2, 16)
    assert sums["sent"]["total"] == sum(each["sent"]["total"] for each in saved)

    events = json.loads(Path("all.json").read_text())
    spans = [event for event in events if event["ph"] == "X"]
    assert {span["cat"] for span in spans} == {"request", "fetch", "flush", "barrier", "origin"}
    assert sum(span["cat"] == "origin" for span in spans) == sums["sent"]["total"]
    requests = {(span["pid"], span["args"]["id"]) for span in spans if span["cat"] == "request"}
    reads = {(span["pid"], span["args"]["id"]) for span in spans
             if (span["cat"], span["name"]) == ("origin", "read")}
    assert reads and reads <= requests

    page = Page("page.html")
    assert sorted(os.listdir("plots")) == ["queues.svg", "requests.svg", "stages.svg", "tasks.svg"]
    assert page.tags.count("svg") == 4 and "8 tasks in" in page.text
    assert all(link.startswith(("#", "data:")) for link in page.links)


def test_counters_add_up_and_a_file_counts_once(work, bare_python):
    populate(work, {"s/a.json": stats("a", 100, create=2, write=3), "s/other.json": "{}",
                    "s/b.json": "\ufeff" + stats("b", 50, create=1, read=4) + "\r\n",
                    "s/c.json": stats("a", 1)})
    sums = json.loads(stagefs("report", "--json", "s", "s/a.json").stdout)
    assert (sums["mounts"], sums["hosts"], sums["absorbed"]["total"]) == (3, 2, 151)
    assert sums["sent"] == {"total": 10, "changes": 3,
                            "by_kind": {"create": 3, "write": 3, "read": 4}}
    assert not Path("stagefs-report.html").exists()


def test_merged_traces_keep_their_nodes_apart_and_a_killed_one_is_read(work, bare_python):
    populate(work, {"a": trace("a", (5, 1, "x")),
                    "b": trace("b", (6, 2, "y"), end=',\n{"ph":"X","na')})
    assert "b ends in mid-event" in stagefs("report", "--merge", "ab", "a", "b").stderr
    events = json.loads(Path("ab").read_text())
    hosts = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert [(hosts[event["pid"]], event["ts"]) for event in events if event["ph"] == "X"] == [
        ("a", 5e6), ("b", 6e6)]
    stagefs("report", "ab")
    assert ["origin", "write", "2", "3.00", "1,500,000.00", "2,000.00"] in Page().rows


def test_stragglers_failures_and_stage_times(work, bare_python):
    populate(work, {f"info/t{n}-info": info(n, 1, zone=n - 4) for n in range(8)})
    populate(work, {"info/slow-info": info(2, 10).replace("\n", "\r\n"),
                    "info/again-info": info(-500, 90) + info(3, 1),
                    "info/bad-info": info(3, 1, ending="DONE EXITCODE=9"), "info/empty-info": ""})
    stagefs("report", "info")
    page = Page()
    assert "11 tasks in 12.00 s" in page.text and "1 straggler took over 2.000 s" in page.text
    assert ["slow", "10.00", "EXECUTE", "done", "info/slow-info"] in page.rows
    assert ["bad", "1.00", "EXECUTE", "exit status 9", "info/bad-info"] in page.rows
    assert ["LOG_START", "11", "250.00", "250.00", "250.00"] in page.rows
    assert "matplotlib is missing" in page.text and "svg" not in page.tags


def test_names_stay_text(work):
    odd = os.fsdecode(b"\xff\n") + MARKUP
    populate(work, {f"{odd}-info": info(0, 1, ending="EXECUTE_DONE"), "s": stats(MARKUP, 1),
                    "t": trace(MARKUP, (0, 1, MARKUP)).replace('"write"', json.dumps(MARKUP))})
    stagefs("report", f"{odd}-info", "s", "t")
    page = Page()
    assert not {"img", "script"} & set(page.tags) and page.tags.count("svg") == 3
    assert ["1,000.00", "origin", MARKUP, MARKUP, MARKUP] in page.rows
    assert any(row[:1] == [r"\xff\x0a" + MARKUP] for row in page.rows)


@pytest.mark.parametrize("arguments, status, message", [
    ("", 2, "an argument is missing"),
    ("absent", 1, "cannot read absent: No such file"),
    ("nothing", 1, "nothing holds no"),
    ("empty", 1, "empty is empty"),
    ("prose", 1, "prose is not a --stats file"),
    ("/dev/zero", 1, "/dev/zero is not a --stats file"),
    ("half", 1, "half is damaged"),
    ("holed", 1, "holed is damaged"),
    ("newer", 1, "newer has format version 2"),
    ("--json trace", 1, "found no counters"),
    ("--merge new stats", 1, "found no trace"),
    ("--plots new stats", 1, "matplotlib is missing"),
    ("--merge trace trace", 1, "trace is one of the inputs"),
    ("-o stats stats", 1, "stats is one of the inputs"),
    ("-o absent/page stats", 1, "cannot write absent/page")])
def test_bad_input_is_named_and_changes_nothing(work, bare_python, arguments, status, message):
    good = stats("a", 1)
    files = {"empty": "", "prose": "Dear reader\n", "half": good[:40], "stats": good,
             "newer": good.replace('"version": 1', '"version": 2'), "trace": trace("a", (0, 1, "")),
             "holed": trace("a", (0, 1, "x"), (1, 1, "y")).replace('"x"', '"')}
    populate(work, {**files, "nothing": None})
    names = sorted(os.listdir())
    assert message in stagefs("report", *arguments.split(), status=status).stderr
    assert sorted(os.listdir()) == names
    assert {name: Path(name).read_text() for name in files} == files


def test_a_missing_python_is_named():
    result = stagefs("report", ".", env={"STAGEFS_PYTHON": "absent"}, status=1)
    assert "cannot run absent" in result.stderr and "STAGEFS_PYTHON" in result.stderr
