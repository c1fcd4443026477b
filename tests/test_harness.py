"""The harness's own guards must be able to fail."""

import contextlib
import errno
import os
import shutil

import pytest

from harness import (
    SOURCE, USER, Node, alive, as_user, assert_same_tree, fails_with, populate, run, sh, spawn,
)
from harness.logs import assert_log

pytestmark = pytest.mark.once


@pytest.fixture
def inner_pytest(work, build):
    def run_tests(text, status):
        shutil.copytree(SOURCE / "tests/harness", work / "tests/harness")
        shutil.copy(SOURCE / "tests/conftest.py", work / "tests")
        shutil.copy(SOURCE / "pytest.ini", work)
        populate(work, {"tests/test_inner.py": "import os, pytest\nfrom harness import *\n" + text})
        return run("/usr/bin/python3", "-m", "pytest", f"--build={build}", status=status).stdout
    return run_tests


def test_a_test_that_hangs_fails_and_its_daemons_end(inner_pytest, work):
    output = inner_pytest(f"""
@pytest.mark.timeout(2)
def test_hangs():
    sh("setsid sleep 1000 >/dev/null 2>&1 & echo $! >{work}/pid; sleep 1000")
def test_next():
    assert not alive(int(open("{work}/pid").read()))
""", status=1)
    assert "ran for more than 2 s" in output
    assert "1 failed, 1 passed" in output
    assert not alive(int((work / "pid").read_text()))


def test_a_sanitizer_report_fails_the_test(inner_pytest):
    output = inner_pytest("""
def test_report():
    path = os.environ["ASAN_OPTIONS"].split(":")[0].removeprefix("log_path=")
    populate("/", {path + ".1": "heap-use-after-free"})
""", status=1)
    assert "heap-use-after-free" in output


@pytest.mark.parametrize("change", [
    "rm b/f", "touch b/new", "chmod 600 b/f", "touch b/f", "ln -sfn other b/link",
    "echo y >b/f; touch -r a/f b/f", "cp -p --remove-destination b/f b/twin",
])
def test_tree_comparison_sees(change, work):
    sh("mkdir a; echo x >a/f; touch -d @1 a/f; ln a/f a/twin; ln -s f a/link; cp -a a b")
    assert_same_tree(work / "b", work / "a")
    sh(change)
    with pytest.raises(AssertionError):
        assert_same_tree(work / "b", work / "a")


def test_an_ordinary_user_can_open_fuse():
    assert as_user(USER, lambda: os.open("/dev/fuse", os.O_RDWR) >= 0 and os.getuid())
    assert sh("id -un", user=USER).stdout == USER + "\n"


def test_nodes_share_files_but_not_memory(work):
    node = Node("n1")
    sh("hostname >name; touch /dev/shm/mine", node=node, cwd=work)
    assert (work / "name").read_text() == "n1\n"
    assert node.view("/dev/shm/mine").exists() and not os.path.exists("/dev/shm/mine")


def test_the_meter_counts_refuses_and_holds(meter, origin):
    with meter.refuse("mkdir", "a*", errno.EDQUOT), fails_with(errno.EDQUOT):
        (meter.point / "b").mkdir()
        (meter.point / "a").mkdir()
    with meter.hold("mkdir") as held:
        maker = spawn("mkdir", meter.point / "c")
        held.wait()
        assert os.listdir(origin) == ["b"]
    assert maker.wait() == 0
    assert sorted(os.listdir(origin)) == ["b", "c"]
    assert meter.counts()["mkdir"] == 3


@pytest.mark.parametrize("text, cuts, right", [
    ("a1\nb1\na2\n", 0, True), ("a1\nb1\na", 0, True), ("a1\nab1\na2\n", 1, True),
    ("a1\nab1\na2\n", 0, False), ("a1\naa2\n", 1, False), ("a1\nxb1\n", 1, False),
    ("a1\na1\n", 0, False), ("a2\na1\n", 0, False), ("b1\n", 0, False), ("a1\n\0", 0, False),
])
def test_the_check_of_logs_tells_right_from_wrong(text, cuts, right):
    with contextlib.nullcontext() if right else pytest.raises(AssertionError):
        assert_log(text.encode(), [[b"a1\n", b"a2\n"], [b"b1\n"]], [1, 0], cuts)
