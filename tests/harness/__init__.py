"""What tests on a real mount are written with; docs/testing.md is the guide."""

from harness.commands import (
    OTHER_USER, SOURCE, USER, alive, as_user, fails_with, missing, need, next_tick, run, sh, spawn,
    stagefs, wait_until,
)
from harness.meter import Meter
from harness.mount import Mount, is_mounted
from harness.node import Node
from harness.tree import (
    assert_same_tree, contents, populate, random_bytes, snapshot, wait_for_contents,
)

__all__ = [
    "OTHER_USER", "SOURCE", "USER", "Meter", "Mount", "Node", "alive", "as_user",
    "assert_same_tree", "contents", "fails_with", "is_mounted", "missing", "need", "next_tick",
    "populate", "random_bytes", "run", "sh", "snapshot", "spawn", "stagefs", "wait_for_contents",
    "wait_until",
]
