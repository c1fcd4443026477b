"""The rules file, the profiles and `stagefs rules`."""

import json
import os
import random

import pytest

from harness import SOURCE, need, run, stagefs

pytestmark = pytest.mark.once


def words(*arguments, **options):
    rows = json.loads(stagefs("rules", "--json", *arguments, **options).stdout)
    return {row["path"]: " ".join(word["word"] for word in row["words"]) for row in rows}


def test_patterns_agree_with_git(work):
    chance = random.Random(1)
    parts = ["a", "b", "ab", "*", "*", "**", "a*", "*b", "?", "a?", "[ab]", "[!a]*", "*a*",
             "[a-c]b", "[[:alpha:]]", "\\*", "*.*"]
    names = ["a", "b", "c", "ab", "ba", "aab", "cb", "*", "a.b", ".a"]
    paths = sorted({"/".join(chance.choices(names, k=chance.randint(1, 4))) + end
                    for end in ("", "/") for _ in range(150)})
    patterns = sorted({chance.choice(["", "", "/"]) + chance.choice(["{}", "{}", "{}/"]).format(
        "/".join(chance.choices(parts, k=chance.randint(1, 4)))) for _ in range(150)})

    run(need("git"), "init", "-q")
    (work / ".gitattributes").write_text("".join(f"{p} p{n}\n" for n, p in enumerate(patterns)))
    by_git = {pattern: set() for pattern in patterns}
    for line in run("git", "check-attr", "--all", "--", *paths).stdout.splitlines():
        path, attribute, _ = line.split(": ")
        by_git[patterns[int(attribute[1:])]].add(path)
    assert sum(map(bool, by_git.values())) > 100

    for pattern in patterns:
        (work / "rules").write_text(f"{pattern} local\n")
        found = words("--rules", "rules", *paths)
        assert {path for path in paths if found[path] == "local"} == by_git[pattern], pattern


def test_each_word_is_shown_with_its_line(work):
    (work / "mine").write_text("# keep\n*.keep\tflush ttl=2m\n")
    shown = stagefs("rules", "--profile", "swift", "--rules", "mine", "r/jobs/a.keep", "x").stdout
    profile = stagefs("rules", "--profile", "swift").stdout
    assert profile == (SOURCE / "rules/profiles/swift.rules").read_text()
    number, line = next((n, text) for n, text in enumerate(profile.splitlines(), 1)
                        if text.startswith("*/jobs/**"))
    assert shown.splitlines() == [
        "r/jobs/a.keep",
        "  flush        mine:2: *.keep flush ttl=2m",
        f"  private      profile swift:{number}: {line}",
        "  ttl=120s     mine:2: *.keep flush ttl=2m",
        "x",
        "  flush        the default",
    ]


@pytest.mark.parametrize("arguments, status, message", [
    (["--rules", "bad"], 1, "bad:2: unknown word 'locl'; a line takes one of flush, hold"),
    (["--rules", "/dev/zero"], 1, "at most 256 KiB"),
    (["--rules", "absent"], 1, "cannot read the rules file absent"),
    (["--profile", "swif"], 1, "the profiles are parsl, snakemake, swift, swift-submit"),
    (["--profile", "swift", "a/../b"], 1, "from the mount's root"),
    (["bad"], 1, "not in a stagefs mount; give --rules or --profile"),
    ([], 2, "needs a PATH"),
])
def test_mistakes_are_explained(work, arguments, status, message):
    (work / "bad").write_text("a log\nb locl\n")
    assert message in stagefs("rules", *arguments, status=status).stderr


@pytest.mark.parametrize("text, advice", [
    ("scratch/ local", "'scratch/**', or '**/scratch/**' at any depth"),
    ("/scratch/ hold private", "'scratch/**'"),
    ("run[0-9]/**/ref?/ pin", "'run[0-9]/**/ref?/**'"),
    ("a/b/ local\n** flush", "'a/b/**'"),
    ("a/b/ local\na/b/** pin", "'a/b/**'"),
    ("scratch/ local\nscratch/** local", None),
    ("**/t[a-c]p*/** local\nt[a-c]p*/ local", None),
    ("jobs/ hold\njobs/** flush", None),
    ("** local\nout/ local", None),
    ("lock.d/ through\njobs/ private ttl=1h\ncore local\nout/ flush -pin", None),
])
def test_a_line_that_misses_a_directorys_files_is_warned_of(work, text, advice):
    (work / "mine").write_text(text)
    shown = stagefs("rules", "--rules", "mine").stderr
    assert shown.endswith("mine:1: the pattern covers the directory and none of its files; for "
                          f"those, write {advice}\n") if advice else shown == ""


def test_a_mount_gives_that_warning_too(work, origin):
    (work / "m").mkdir()
    shown = stagefs("run", "--rule", "scratch/ local", origin, "m", "--", "true").stderr
    assert "--rule:1: " in shown and "write 'scratch/**'" in shown


def test_every_profile_is_valid():
    for name in os.listdir(SOURCE / "rules/profiles"):
        shown = stagefs("rules", "--profile", name.removesuffix(".rules"))
        assert shown.stdout.startswith("#") and shown.stderr == ""
