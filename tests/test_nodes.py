"""Two nodes over one origin: conflicts and merges."""

import re

import pytest

from harness import Node, contents, populate, sh


@pytest.fixture
def two(mount):
    """Neither flushes or looks again by itself, so the test decides who is first."""
    nodes = Node("first"), Node("second")
    return [mount(node=node, flush_delay="1h", ttl="1h") for node in nodes]


def numberless(origin):
    return {re.sub(r"(conflict-\w+)-\d+", r"\1", name): text
            for name, text in contents(origin).items()}


START = {"d": None, "d/f": "old"}
OURS = "d/f.conflict-second"


# What the first node does and flushes, what the second had done meanwhile, the origin's difference
# from START afterwards (False: gone), and whether the second's barrier reports a conflict.
@pytest.mark.parametrize("first, second, changes, conflict", [
    ("printf A >d/f", "printf B >d/f", {"d/f": "A", OURS: "B"}, True),
    ("printf new >d/f", "printf BBB >d/f", {"d/f": "new", OURS: "BBB"}, True),
    ("printf A >>d/f", "printf B >>d/f", {"d/f": "oldA", OURS: "oldB"}, True),
    ("printf A >d/g", "printf B >d/g", {"d/g": "A", "d/g.conflict-second": "B"}, True),
    ("printf A >d/f", "printf B >t; mv t d/f", {"d/f": "A", OURS: "B"}, True),
    ("printf A >g", "mv d/f g", {"d/f": False, "g": "A", "g.conflict-second": "old"}, True),
    ("ln -s A l", "ln -s B l", {"l": "-> A", "l.conflict-second": "-> B"}, True),
    ("mkdir n; printf A >n/a", "printf B >n", {"n": None, "n/a": "A", "n.conflict-second": "B"},
     True),
    ("printf A >n", "mkdir n; printf B >n/b",
     {"n": "A", "n.conflict-second": None, "n.conflict-second/b": "B"}, True),
    ("printf A >d/f", "rm d/f", {"d/f": "A"}, None),
    ("rm d/f", "printf B >d/f", {"d/f": "B"}, None),
    ("rm d/f", "rm d/f", {"d/f": False}, False),
    ("mkdir -p n/m; printf A >n/m/a", "mkdir -p n/m; printf B >n/m/b",
     {"n": None, "n/m": None, "n/m/a": "A", "n/m/b": "B"}, False),
    ("mkdir n; printf A >n/a", "mkdir t; printf B >t/b; mv t n",
     {"n": None, "n/a": "A", "n/b": "B"}, False),
    ("printf A >d/a", "rm -r d", {"d/f": False, "d/a": "A"}, None),
    ("rm -r d", "printf B >d/b", {"d/f": False, "d/b": "B"}, False),
    ("rm -r d", "chmod 700 d", {"d": False, "d/f": False}, False),
    ("mv d e", "printf B >d/b", {"d/f": False, "d/b": "B", "e": None, "e/f": "old"}, False),
    ("printf A >d/a", "mv d e", {"d": False, "d/f": False, "e": None, "e/f": "old", "e/a": "A"},
     False),
    ("printf A >d/f", "chmod 600 d/f", {"d/f": "A"}, None),
])
def test_no_node_destroys_what_it_has_not_seen(two, origin, first, second, changes, conflict):
    populate(origin, START)
    two[1].sh("cat d/f; " + second)
    two[0].exec(first)
    result = two[1].sync(status=None)

    expected = {name: text for name, text in {**START, **changes}.items() if text is not False}
    assert numberless(origin) == expected
    if conflict is not None:
        assert (result.returncode, "conflict" in result.stderr) == (conflict, conflict)
    two[1].sync()
    two[1].exec("find . >/dev/null")
    assert contents(two[1]) == contents(origin)


def test_each_conflict_keeps_a_copy_and_is_named(two, origin):
    for turn in range(3):
        two[1].sh(f"printf B{turn} >f")
        two[0].exec(f"printf A{turn} >f")
        assert "f.conflict-second-" in two[1].sync(status=1).stderr
    assert sorted(contents(origin).values()) == ["A2", "B0", "B1", "B2"]
    assert {row["path"] for row in two[1].status()["conflicts"]} == {"f"}


def test_a_task_that_loses_a_conflict_exits_75(two, origin):
    result = two[1].exec(f"printf B >f; printf A >{origin}/f", status=75)
    assert "f.conflict-second-" in result.stderr
    assert numberless(origin) == {"f": "A", "f.conflict-second": "B"}


def test_a_conflict_on_the_longest_name_keeps_both(two, origin):
    two[1].sh(f"printf B >{'n' * 255}")
    two[0].exec(f"printf A >{'n' * 255}")
    two[1].sync(status=1)
    assert sorted(contents(origin).values()) == ["A", "B"]


def test_tasks_that_take_turns_never_conflict(two, origin):
    for turn in range(10):
        two[turn % 2].exec(f"mkdir -p d; echo {turn} >>d/f; cp d/f t; mv t d/copy")
    text = "".join(f"{turn}\n" for turn in range(10))
    assert contents(origin) == {"d": None, "d/f": text, "d/copy": text}


def test_a_directory_made_again_elsewhere_drops_what_was_cached(mount, origin):
    one, other = (mount(rules="r/p/** private", ttl="1h") for _ in range(2))
    one.exec("mkdir -p r/p/x; echo old >r/p/x/f; echo old >r/in")
    other.exec("rm -r r; mkdir -p r/p; echo new >r/in")
    assert one.exec("cat r/in; test ! -e r/p/x/f; mkdir -p r/p/x; echo new >r/p/x/g").stdout == (
        "new\n")
    assert contents(origin / "r/p") == {"x": None, "x/g": "new\n"}


def test_a_barrier_reports_the_conflict_of_a_directory_above_its_files(mount, origin):
    (origin / "a/b/c").mkdir(parents=True)
    fs = mount(node=Node("n"), flush_delay="1h", ttl="1h")
    fs.sh("echo ours >a/b/c/f")
    sh("rm -r a/b; ln -s elsewhere a/b", cwd=origin)
    assert "conflict on a/b:" in fs.sync(status=1).stderr
    assert (origin / "a/b.conflict-n-1/c/f").read_text() == "ours\n"
    fs.sync()


def test_a_task_hears_of_an_earlier_conflict_above_its_files(mount, origin):
    (origin / "a/b").mkdir(parents=True)
    fs = mount(node=Node("n"), flush_delay="0s", ttl="1h")
    task = fs.exec(f"""exec 3>a/b/f; rm -r {origin}/a/b; echo theirs >{origin}/a/b
        echo ours >&3; exec 3>&-
        until [ -e {origin}/a/b.conflict-n-1/f ]; do sleep 0.02; done""", status=75)
    assert "conflict on a/b:" in task.stderr
