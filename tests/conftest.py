"""Options and fixtures for every test; docs/testing.md is the guide."""

import os
import signal
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import SOURCE, Meter, Mount, assert_same_tree, stalls  # noqa: E402
from harness.faults import lagging, preload  # noqa: E402
from harness.mount import make_directory  # noqa: E402
from harness.sandbox import Sandbox  # noqa: E402

TIME_LIMIT = 120


def pytest_addoption(parser):
    parser.addoption("--build", default=os.environ.get("STAGEFS_BUILD", SOURCE / "build"),
                     help="the build directory (default: $STAGEFS_BUILD, or ./build)")
    parser.addoption("--io", default="daemon", choices=["daemon", "passthrough", "auto"],
                     help="the I/O mode of every mount that does not name one")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--seed", type=int, default=0,
                     help="changes the model test's examples, and the pauses of --stall")
    parser.addoption("--stall", type=float, default=0, metavar="SECONDS",
                     help="pause the tests at random for up to this long, as a busy machine would")
    parser.addoption("--lag", type=float, default=0, metavar="SECONDS",
                     help="pause the threads of stagefs at random for up to this long")


def pytest_configure(config):
    config.option.build = Path(config.option.build).resolve()
    if not (config.option.build / "stagefs").exists():
        raise pytest.UsageError(f"no stagefs in {config.option.build}: build it, or give --build")
    if os.geteuid():
        raise pytest.UsageError("the tests make mount namespaces and switch users: run as root")
    # nohup and a shell's `&` ignore these. Programs would inherit that, but not a handler.
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(config, items):
    if not config.option.slow:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    report = (yield).get_result()
    if report.failed and call.when != "teardown" and "sandbox" in getattr(item, "funcargs", {}):
        for name, text in item.funcargs["sandbox"].read_logs().items():
            report.sections.append((name, text[-8000:]))


@pytest.fixture(autouse=True)
def sandbox(request):
    marker = request.node.get_closest_marker("timeout")
    box = Sandbox(request.config.option.build, marker.args[0] if marker else TIME_LIMIT)
    if request.config.option.lag:
        os.environ.update(preload(lagging(box.top, request.config.option.lag)))
    stalls.begin(request.config.option.stall, f"{request.config.option.seed} {request.node.nodeid}")
    yield box
    reports = [text for name, text in box.close().items()
               if name.startswith("sanitizer") or "runtime error:" in text]
    if reports:
        pytest.fail("a sanitizer reported:\n" + "\n".join(reports)[:12000], pytrace=False)


@pytest.fixture
def work(sandbox):
    """The test's own directory, and its current one: in memory, and open to every user."""
    return sandbox.work


@pytest.fixture
def build(sandbox):
    """The build directory, where every user can reach it. It is first on PATH."""
    return sandbox.build


@pytest.fixture
def io(request):
    return request.config.option.io


@pytest.fixture
def origin(work):
    """An empty directory."""
    return make_directory(work / "origin")


@pytest.fixture
def meter(sandbox, origin, request):
    """A Meter over `origin`, with no latency: mount(origin=meter). It has no cache, unless the
    test gives its duration as an indirect parameter."""
    made = Meter(origin, sandbox.work / "meter", sandbox.logs / "meter",
                 cache=getattr(request, "param", "0s"))
    yield made
    made.close()


@pytest.fixture
def mount(sandbox, origin, io):
    """mount(flush_delay="1h", xattrs=True, rules="*.log log") returns a Mount that serves.

    Keywords are mount options (None leaves one out), but for these: `origin`, `at` (the mount
    point), `rules` (the text of a rules file), `user`, `node`, `env`, and start=False.
    Each call is another mount, with a state of its own, over the same origin.
    """
    mounts, default_origin = [], origin

    def new(origin=origin, at=None, rules=None, user=None, start=True, **options):
        name = f"mount{len(mounts) + 1}"
        if user and origin == default_origin:
            make_directory(origin, user)
        if rules is not None:
            options["rules"] = sandbox.work / f"{name}.rules"
            options["rules"].write_bytes(os.fsencode(rules))
        point = make_directory(Path(at)) if at else make_directory(sandbox.work / name, user)
        options = {"io": "daemon" if user else io, "state": sandbox.work / f"{name}.state",
                   **options}
        mounts.append(Mount(origin, point, sandbox.logs / name, user, **options))
        return mounts[-1].start() if start else mounts[-1]

    yield new
    for each in mounts:
        assert not each.crashed(), f"the daemon crashed: {each.log()}"


@pytest.fixture
def inside(mount, origin):
    """inside(**options) mounts with flushing delayed, and enters the mount. When the test has
    ended, a drain must leave the origin equal to the mount."""
    entered = []

    def enter(**options):
        entered.append(mount(**{"flush_delay": "1h", **options}))
        os.chdir(entered[-1])
        return entered[-1]

    yield enter
    for each in entered:
        each.sync(timeout="60s")
        assert_same_tree(origin, each)
