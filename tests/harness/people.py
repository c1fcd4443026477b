"""Several accounts, and scripts in which they take turns.

A script has a step on each line. "ann: COMMAND" must succeed, and "ann! COMMAND" must fail.
"""

import re
import shlex
from pathlib import Path

TEAM = 5100
UIDS = {"root": 0, "ann": 5001, "bob": 5002, "eve": 5003}
PASSWD = "".join(f"{name}:x:{uid}:{uid}::/tmp:/bin/sh\n" for name, uid in UIDS.items() if uid)
GROUP = "".join(f"{name}:x:{uid}:\n" for name, uid in UIDS.items() if uid) + \
    f"team:x:{TEAM}:ann,bob\n"


def account_files(directory):
    """Writes this machine's accounts with ours added, and returns {copy: original}."""
    for name, more in ("passwd", PASSWD), ("group", GROUP):
        (directory / name).write_text(more + Path("/etc", name).read_text())
    return {directory / name: f"/etc/{name}" for name in ("passwd", "group")}


def steps(script):
    return [re.fullmatch(r"(\w+)([:!]) (.*)", line.strip()).groups()
            for line in script.strip().splitlines()]


def as_bash(script, between=":", switch=True, top="."):
    """Bash that prints each step with its output, and says where its outcome is not the script's.
    Without `switch` all steps are made by whoever runs it."""
    lines = []
    for name, outcome, command in steps(script):
        become = f"setpriv --reuid={name} --regid={name} --init-groups" if switch else ""
        shell = f"bash -ec {shlex.quote(f'cd {top}; {command}')}"
        lines += [f"echo {shlex.quote(f'{name}{outcome} {command}')}",
                  f"{'!' if outcome == '!' else ''} {become} {shell} 2>&1 || echo WRONG OUTCOME",
                  between]
    return "\n".join(["umask 022", *lines])


def assert_same_transcript(seen, expected):
    __tracebackhide__ = True
    assert "WRONG OUTCOME" not in expected, f"the script is wrong without stagefs:\n{expected}"
    seen, expected = (re.split(r"^(?=(?:%s)[:!] )" % "|".join(UIDS), text, flags=re.M)
                      for text in (seen, expected))
    wrong = [f"{ours}--- but without stagefs:\n{theirs}"
             for ours, theirs in zip(seen, expected, strict=True) if ours != theirs]
    assert not wrong, "\n".join(wrong)
