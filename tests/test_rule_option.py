"""The option --rule."""

import json

import pytest

from harness import contents, stagefs

pytestmark = pytest.mark.once


def test_rules_come_in_their_order_after_the_file(work):
    (work / "file").write_text("a local\nb local\nc local\n")
    shown = stagefs("rules", "--json", "--rule", "a hold", "--rule", "b hold", "--rules", "file",
                    "--rule=b log", "a", "b", "c").stdout
    found = [row["words"][0] for row in json.loads(shown)]
    assert [(word["word"], word["source"], word["line"]) for word in found] == [
        ("hold", "--rule", 1), ("log", "--rule", 3), ("local", "file", 3)]


@pytest.mark.parametrize("rule, status, message", [
    ("b locl", 1, "--rule:2: unknown word 'locl'"),
    ("b", 1, "--rule:2: "),
    ("", 2, "--rule takes 'PATTERN WORDS'"),
])
def test_a_bad_rule_stops_the_job(origin, rule, status, message):
    failed = stagefs("run", "--rule", "a local", "--rule", rule, origin, origin, "--", "touch",
                     origin / "ran", status=None)
    assert failed.returncode and message in failed.stderr and contents(origin) == {}
    stagefs("rules", "--rule", "a local", "--rule", rule, status=status)


def test_a_job_follows_every_rule(origin):
    stagefs("run", "--rule", "a local", "--rule", "b local", origin, origin, "--", "touch",
            *(origin / name for name in "abc"))
    assert contents(origin) == {"c": ""}


def test_a_recovery_follows_the_rules_of_the_last_mount(mount, origin):
    fs = mount(rule="b local", flush_delay="1h").remount(rule="a local")
    fs.sh("touch a b")
    fs.kill()
    stagefs("recover", "--state", fs.state)
    assert contents(origin) == {"b": ""}
