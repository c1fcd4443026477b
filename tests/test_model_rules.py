"""Two mounts take random steps under every rule word, and harness/pair.py judges each.

The steps come from a seed, not from Hypothesis, whose first dozens of examples have only a few. A
failure prints its script, which harness.pair.replay_pair() runs again.
"""

import random

import pytest

from harness.pair import DIRECTORIES, FILES, LOGS, MARKERS, NODES, replay_pair

SETTINGS = [("1h", "1h"), ("0s", "1h"), ("3ms", "0s")]
PACKED = [path for path in FILES if path.startswith("pack/")]


def random_change(pick):
    packed = [(pick(["write", "append", "remove"]), pick(PACKED)), ("move", *PACKED)]
    return pick([("write", pick(FILES)), ("write", pick(FILES)), ("append", pick(FILES)),
                 ("remove", pick(FILES)), ("move", pick(FILES), pick(FILES)),
                 ("log", pick(LOGS)), ("mark",), *packed])


def random_round(chance):
    """Something of every kind, in any order, by either node."""
    def coin():
        return pick([False, True])

    def changes(node):
        return [("change", node, pick([False, False, True]),
                 *(random_change(pick) for _ in range(chance.randint(1, 4))))]

    def hand_over(node, path):
        directory = path.split("/")[0]
        return [("look", 1 - node, directory, True), ("change", node, False, ("write", path)),
                ("fsync", node, path), ("sync", node, directory),
                ("look", 1 - node, directory, False), ("look", 1 - node, directory, True)]

    def publish(node):
        return [("change", node, False, ("write", pick(["flush/a", "flush/b"])), ("mark",)),
                ("fsync", node, MARKERS[node])]

    def one(operation, *arguments):
        return [(operation, pick(NODES), *arguments)]

    pick = chance.choice
    groups = [
        *(changes(pick(NODES)) for _ in range(12)), publish(pick(NODES)),
        *(hand_over(pick(NODES), path) for path in ("fresh/a", pick(PACKED), pick(FILES))),
        *(one("look", pick(DIRECTORIES), coin()) for _ in range(4)),
        one("sync", ""), one("sync", pick(DIRECTORIES)), one("fsync", pick(FILES)),
        one("fsync", pick(LOGS)), one("miss"), one("forever"), one("evict"),
        one("restart", "kill"), one("restart", pick(["recover", "umount"])),
    ]
    chance.shuffle(groups)
    return [step for group in groups for step in group]


def explore(mount, seed, flush_delay, ttl, rounds):
    chance = random.Random(f"{seed} {flush_delay} {ttl}")
    replay_pair(mount, {"flush_delay": flush_delay, "ttl": ttl},
                *(step for _ in range(rounds) for step in random_round(chance)))


@pytest.mark.concurrent
@pytest.mark.timeout(300)
@pytest.mark.parametrize("flush_delay, ttl", SETTINGS)
def test_quick(mount, request, flush_delay, ttl):
    explore(mount, request.config.option.seed, flush_delay, ttl, rounds=2)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("flush_delay, ttl", [*SETTINGS, ("1h", "0s")])
def test_long(mount, request, flush_delay, ttl):
    for part in range(100, 150):
        explore(mount, request.config.option.seed + part, flush_delay, ttl, rounds=5)
