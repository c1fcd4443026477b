"""Swift's flow from a submit host to two nodes: with examples/task-wrapper.sh, and with Swift/K
itself where SWIFT_HOME names a build of it."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cluster import Cluster, assert_outputs, run_offline, set_up_example
from harness import SOURCE, Node, contents, sh, stagefs, wait_until

FAILING_SCRIPT = """
type file;
app (file never) complain(file text) { sh "-c" "cat in/0 >&2; exit 3"; }
file text <"in/0">;
file never <"never">;
never = complain(text);
"""


class Site:
    """A work directory behind a meter, two nodes, and the host that submits."""

    def __init__(self, work, meter, mount, layout):
        self.meter, self.home = meter, work / "home"
        self.cluster = Cluster(work, meter.point)
        self.login = Node("login")
        self.env = {**self.cluster.env, "STAGEFS_ORIGIN": meter.point, "STAGEFS_LINGER": "1s"}
        self.on_demand = layout == "on-demand"
        if not self.on_demand:
            self.cluster.mount(mount, profile="swift")
        if layout == "submit-mount":
            mount(origin=meter.point, at=meter.point, node=self.login, profile="swift-submit")

    def assert_clean(self):
        wait_until(lambda: "stagefs-rm" in self.cluster.dispatched(), "the cleanup")
        wait_until(lambda: not os.listdir(self.meter.directory), "an empty work directory")
        if self.on_demand:
            self.cluster.wait_unmounted()
            assert contents(self.meter.directory) == {}


class StandIn(Site):
    """Does what Swift's client does, in its order, and looks for each result only once."""

    def submit(self, script, cwd=None):
        return sh(f"home={self.home}\n{script}", node=self.login, cwd=cwd or self.meter.point / "r",
                  env={**self.env, "STAGEFS_PROFILE": "swift"}).stdout

    def begin(self):
        self.submit(f"mkdir -p r/shared/{{in,out}} r/status r/info $home/out $home/info\n"
                    f"cp {SOURCE}/examples/task-wrapper.sh r/shared/; cp $home/in/* r/shared/in/",
                    cwd=self.meter.point)

    def task(self, name, left, right):
        self.submit(f"""
            stagefs-bash shared/task-wrapper.sh {name}-c -i {left} -i {right} -o out/{name} -- \\
                sh -c 'cat {left} {right} >out/{name}'
            rm status/c/_{name}-c-success
            cp shared/out/{name} $home/out/; cp info/c/{name}-c-info $home/info/""")

    def run(self, width):
        self.begin()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda i: self.task(f"first-{i}", f"in/{i % 10}", f"in/{(i + 1) % 10}"),
                          range(width)))
            list(pool.map(lambda i: self.task(f"second-{i}", f"out/first-{i}",
                                              f"out/first-{(i + 1) % width}"), range(width)))
        self.submit("stagefs-rm -rf r", cwd=self.meter.point)
        return list((self.home / "info").iterdir())

    def run_failing(self):
        self.begin()
        return self.submit("""
            stagefs-bash shared/task-wrapper.sh c -i in/0 -- sh -c 'cat in/0 >&2; exit 3'
            cat status/c/_c-error; echo STDERR; cat jobs/c/c/_stderr.txt""")


class Swift(Site):
    """examples/swift as it is with mounts on demand, and with plain local jobs otherwise."""

    def swift(self, *arguments, **options):
        config = (SOURCE / "examples/swift/swift.conf").read_text()
        if not self.on_demand:
            config = re.sub(r"execution \{.*?\}", 'execution.type: "local"', config, flags=re.S)
        (self.home / "swift.conf").write_text(config)
        shutil.rmtree(self.home / "run001", ignore_errors=True)
        return run_offline(
            Path(os.environ["SWIFT_HOME"], "bin/swift"), "-config", "swift.conf", *arguments,
            node=self.login, cwd=self.home, **options,
            env={**self.env, "SWIFT_USAGE_STATS": 0, "SWIFT_USERHOME": self.home}).stdout

    def run(self, width):
        shutil.copy(SOURCE / "examples/swift/pairs.swift", self.home)
        assert "RunID: run001" in self.swift("pairs.swift", f"-width={width}")
        return list(self.home.glob("run001/*.d/*-info"))

    def run_failing(self):
        (self.home / "failing.swift").write_text(FAILING_SCRIPT)
        return self.swift("failing.swift", status=2)


@pytest.fixture(params=[StandIn, pytest.param(Swift, marks=pytest.mark.unsanitized)])
def site(request, work, meter, mount):
    if request.param is Swift and not os.environ.get("SWIFT_HOME"):
        pytest.skip("set SWIFT_HOME to a build of Swift/K, with Java 8 on PATH")

    def new(layout):
        set_up_example(None, work / "home")
        return request.param(work, meter, mount, layout)

    return new


LAYOUTS = ["mounted", "submit-mount", "on-demand"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_runs_of_one_name(site, layout):
    site = site(layout)
    for edition in "the first run", "the other run":
        set_up_example(None, site.home, edition)
        site.cluster.log.write_text("")
        logs = site.run(5)
        assert_outputs(site.home, 5, edition)
        assert [log.read_text().split()[-1] for log in logs] == ["END"] * 10
        assert site.cluster.dispatched().count("stagefs-bash") == 10
        site.assert_clean()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_failed_tasks_stderr_reaches_the_submit_host(site, layout):
    site = site(layout)
    assert re.search(r"STDERR[ -]*\ninput 0 of the first run", site.run_failing())


def per_task(site, width):
    before = site.meter.counts()
    site.run(width)
    site.assert_clean()
    assert_outputs(site.home, width)
    cost = {kind: count / (2 * width) for kind, count in site.meter.counts(before).items()}
    print({kind: round(count, 2) for kind, count in cost.items() if count})
    return cost


@pytest.mark.once
@pytest.mark.unsanitized
@pytest.mark.timeout(300)
@pytest.mark.parametrize("layout", [LAYOUTS[0], *(pytest.param(layout, marks=pytest.mark.slow)
                                                  for layout in LAYOUTS[1:])])
def test_what_a_task_costs_the_origin(site, layout):
    cost = per_task(site(layout), 50)
    assert cost["mkdir"] <= 0.3 and cost["symlink"] == 0
    # Without rename flags, a link and an unlink claim the output's name, and count as one.
    # A mounted submit host publishes ten inputs and the wrapper too, for 100 tasks.
    assert round(cost["link"] + cost["rename"], 2) <= (1.11 if layout == "submit-mount" else 1)
    assert cost["write"] <= 3 and cost["changes"] - cost["link"] <= 9


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("meter", ["1s"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_a_task_costs_behind_a_clients_cache(site, layout):
    assert per_task(site(layout), 50)["total"] <= (100 if layout == "submit-mount" else 45)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("meter", ["1s"], indirect=True)
def test_what_a_task_costs_without_stagefs(site, work):
    site = site("on-demand")
    for name in "bash", "rm":
        script = work / f"bin/stagefs-{name}"
        script.write_text(script.read_text().replace(f'stagefs-{name} "$@"', f'{name} "$@"'))
    cost = per_task(site, 50)
    assert cost["mkdir"] > 2.5 and cost["symlink"] == 2 and cost["write"] > 40


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_what_the_storm_costs_the_origin(origin, io):
    result = stagefs("bench", "--json", "--tasks", 2000, "--io", io, origin)
    requests = json.loads(result.stdout)["staged"]["requests"]
    counts = {**requests["by_kind"], "changes": requests["changes"], "total": requests["total"]}
    cost = {kind: count / 2000 for kind, count in counts.items()}
    print(cost)
    assert cost["rmdir"] == cost["symlink"] == cost["unlink"] == 0
    assert counts["mkdir"] <= 3 * (36 + 1) + 1, "info/, status/, jobs/, their buckets, out/"
    assert cost["write"] <= 2.1 and cost["changes"] <= 5.1 and cost["total"] <= 30
