"""Two mounts of one origin under every rule word, and a model of what the origin may hold.

Each word has a directory. The model keeps each path's latest text, and the texts that the origin
may still have for it; a barrier leaves only the latest. None stands for an absent file.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from harness.commands import run, stagefs
from harness.logs import assert_log
from harness.meter import Meter
from harness.mount import make_directory
from harness.tree import contents, populate

RULES = """
hold/**     hold
local/**    local
log/**      log
flush/done* marker
pack/**     pack
through/**  through
private/**  private
pin/**      pin
inplace/**  inplace
fresh/**    ttl=0
forever/**  ttl=forever
"""
NODES = 0, 1
PATIENCE = "30s"
FILE_DIRECTORIES = ("flush", "hold", "local", "through", "private", "pin", "inplace", "fresh",
                    "pack")
DIRECTORIES = *FILE_DIRECTORIES, "log", "forever"
FILES = [f"{directory}/{name}" for directory in FILE_DIRECTORIES for name in "ab"]
LOGS = ["log/a", "log/b"]
MARKERS = [f"flush/done{node}" for node in NODES]
FOREVER = "forever/a"
INPUTS = {path: f"input {path}\n" for path in FILES + [FOREVER]
          if path.endswith("/a") and not path.startswith("local/")}
SHARED = [path for path in FILES + MARKERS + [FOREVER] if not path.startswith("local/")]


def word(path):
    return path.split("/")[0]


def text_of(path):
    with contextlib.suppress(FileNotFoundError):
        return path.read_text()


class Peer:
    """One node: its mount, and what only it has or knows."""

    def __init__(self, mount):
        self.mount = mount
        self.lines = {path: [] for path in LOGS}
        self.lines_sent = dict.fromkeys(LOGS, 0)
        self.start_afresh()

    def start_afresh(self):
        self.local = {}
        self.unflushed = set()
        self.written = set()  # those of `unflushed` whose last change was to their bytes
        self.stale = set(SHARED)  # not looked at since another node changed them
        self.forever = None  # the text that it has fetched and still has


class Pair:
    """step("sync", 0, "") runs on_sync(0, ""), and then judges the origin."""

    def __init__(self, mount, **options):
        self.options = {"flush_delay": "1h", "ttl": "1h", **options}
        self.script = [self.options]
        self.top = Path(tempfile.mkdtemp(dir=os.getcwd()))
        self.origin = make_directory(self.top / "origin")
        populate(self.origin, {**dict.fromkeys(DIRECTORIES), **INPUTS})
        stagefs("pack", "--remove", self.origin / "pack")
        self.packs, self.members = None, {}
        self.meter = Meter(self.origin, self.top / "meter", self.top / "meter.log")
        self.peers = [Peer(mount(origin=self.meter, at=self.top / f"mount{node}", rules=RULES,
                                 state=self.top / f"state{node}", **self.options))
                      for node in NODES]
        self.latest = {path: INPUTS.get(path) for path in SHARED}
        self.possible = {path: {text} for path, text in self.latest.items()}
        self.moved_in = set()  # held names whose file the origin may know by another name
        self.vouched = {}  # a marker's text -> what is possible once the origin has that
        self.serial = self.kills = 0

    def step(self, operation, *arguments):
        self.script.append((operation, *arguments))
        getattr(self, "on_" + operation)(*arguments)
        self.judge_origin()

    def at_origin(self, path):
        """A member goes only once an ordinary file hides it, so the packs are read first."""
        packs = sorted((self.origin / "pack").glob("stagefs-*.tar"))
        if word(path) == "pack" and packs != self.packs:
            with tempfile.TemporaryDirectory(dir=self.top) as into:
                for pack in packs:
                    shutil.copy(pack, into)
                stagefs("unpack", "--remove", into)
                self.members = {f"pack/{name}": text for name, text in contents(into).items()}
            self.packs = packs
        text = text_of(self.origin / path)
        return self.members.get(path) if text is None else text

    def judge_origin(self):
        """The flushers may be at work, so a marker is read before what it vouches for."""
        for marker in MARKERS:
            for path, texts in self.vouched.get(text_of(self.origin / marker), {}).items():
                assert self.at_origin(path) in texts, f"{marker} came before {path}"
        for path, texts in self.possible.items():
            text = self.at_origin(path)
            assert text in texts or self.half_written(path, text), f"the origin's {path} is wrong"
        assert os.listdir(self.origin / "local") == [], "a local file has left"
        for path in LOGS:
            assert_log((text_of(self.origin / path) or "").encode(),
                       [peer.lines[path] for peer in self.peers],
                       [peer.lines_sent[path] for peer in self.peers], cuts=self.kills)

    def half_written(self, path, text):
        """Under `inplace`, a file is empty between its creation or truncation and its one write."""
        return word(path) == "inplace" and text == "" and any(
            path in peer.unflushed for peer in self.peers)

    def new_text(self, node):
        self.serial += 1
        return f"<{self.serial} from {node}>\n"

    def seen_by(self, node, path):
        return self.peers[node].local.get(path) if word(path) == "local" else self.latest[path]

    def allow(self, path, texts):
        self.possible[path] |= texts
        for files in self.vouched.values():
            if path in files:
                files[path] |= texts

    def record(self, node, path, text):
        peer = self.peers[node]
        if word(path) == "local":
            peer.local[path] = text
            return
        self.latest[path] = text
        peer.unflushed.add(path)
        peer.written.discard(path)
        self.peers[1 - node].stale.add(path)
        if word(path) != "hold" or text is None or path in self.moved_in:
            self.allow(path, {text})

    def settle(self, node, paths):
        """A barrier of this node has covered these paths."""
        peer = self.peers[node]
        for path in peer.unflushed & set(paths):
            peer.unflushed.remove(path)
            peer.written.discard(path)
            self.moved_in.discard(path)
            if path in LOGS:
                peer.lines_sent[path] = len(peer.lines[path])
            else:
                self.possible[path] = set()
                self.allow(path, {self.latest[path]})

    def take_over(self, node, path):
        """Keeps clear of conflicts: the other node flushes the file, and this one looks at it."""
        if path in self.peers[1 - node].unflushed:
            self.on_sync(1 - node, word(path))
        if path in self.peers[node].stale:
            self.on_look(node, word(path), True)

    def on_change(self, node, task, *changes):
        """Makes changes such as ("write", path) in one script, under `exec` if `task`."""
        for how, *paths in changes:
            for path in [MARKERS[node]] if how == "mark" else paths:
                if path in SHARED:
                    self.take_over(node, path)
        peer, lines, changed = self.peers[node], [], set()
        for how, *paths in changes:
            line, *paths = getattr(self, how)(node, *paths)
            lines.append(line)
            changed.update(paths)
            self.settle(node, [path for path in paths[-1:] if word(path) == "through"])
            if how == "mark":
                files = peer.written & changed if task else peer.written
                self.vouched[self.latest[MARKERS[node]]] = {
                    path: {self.latest[path]} for path in files
                    if path in FILES and (word(path) in ("flush", "pack") or task)}
        peer.mount.sh("\n".join(lines), task=task)
        if task:
            self.settle(node, changed)

    # Each change returns its command, and the paths that it changes.

    def write(self, node, path, append=False):
        text = self.new_text(node)
        self.record(node, path, (append and self.seen_by(node, path) or "") + text)
        if path in SHARED:
            self.peers[node].written.add(path)
        return f"printf '{text}' {'>>' if append else '>'}{path}", path

    def append(self, node, path):
        return self.write(node, path, append=True)

    def remove(self, node, path):
        if self.seen_by(node, path) is None:
            return f"test ! -e {path}",
        self.record(node, path, None)
        return f"rm {path}", path

    def move(self, node, old, new):
        text = self.seen_by(node, old)
        if text is None or old == new:
            return self.write(node, old)
        if new in SHARED:
            if word(new) == "hold":
                self.moved_in.add(new)
            # The rename may arrive before the bytes, and a name may be freed before it is taken.
            self.allow(new, {None} | self.possible.get(old, set()))
        self.record(node, new, text)
        self.record(node, old, None)
        return f"mv {old} {new}", old, new

    def mark(self, node):
        return self.write(node, MARKERS[node])

    def log(self, node, path):
        lines = [self.new_text(node) for _ in range(2)]
        self.peers[node].lines[path] += [line.encode() for line in lines]
        self.peers[node].unflushed.add(path)
        return f"printf '{''.join(lines)}' >>{path}", path

    def on_sync(self, node, below):
        peer = self.peers[node]
        peer.mount.sync(below, timeout=PATIENCE)
        self.settle(node, [path for path in peer.unflushed if below in ("", word(path))])

    def on_fsync(self, node, path):
        peer = self.peers[node]
        if path in peer.unflushed and (path in LOGS or self.latest[path]):
            peer.mount.sh(f"sync {path}")
            if word(path) != "hold":
                self.settle(node, [path])

    def on_look(self, node, directory, task):
        """Lists a directory, and reads every file in it of which the node has only one right
        view. A task, or a TTL of 0, must see what the other node has flushed."""
        peer, other = self.peers[node], self.peers[1 - node]
        asks = task or directory in ("fresh", "through") or self.options["ttl"] == "0s"
        due = {path: self.seen_by(node, path) for path in FILES + MARKERS
               if path not in other.unflushed and (asks or path not in peer.stale)}
        due.update({path: text_of(self.origin / path) for path in LOGS
                    if asks and path not in peer.unflushed | other.unflushed})
        due = {path: text for path, text in due.items() if word(path) == directory}
        listing, *texts = peer.mount.sh(f"ls {directory}" + "".join(
            f"; echo -n '|'; test ! -e {path} || cat {path}" for path in due), task=task
        ).stdout.split("|")
        assert dict(zip(due, texts)) == {path: text or "" for path, text in due.items()}
        assert {f"{directory}/{name}" for name in listing.split()} & due.keys() == {
            path for path, text in due.items() if text}
        peer.stale -= due.keys()

    def on_miss(self, node):
        """Of two names that the node cannot know, only the private one is not asked for."""
        self.serial += 1
        with self.meter.watch("*", f"*/absent{self.serial}") as asked:
            self.peers[node].mount.exec(
                f"test ! -e private/absent{self.serial}; test ! -e flush/absent{self.serial}")
        assert {word(path) for _, path in asked.seen} == {"flush"}

    def on_forever(self, node):
        """Replaces the file at the origin. A node that has it goes on with its own copy."""
        peer = self.peers[node]
        before = peer.mount.exec(f"cat {FOREVER}").stdout
        assert before == (peer.forever or self.latest[FOREVER])
        peer.forever, self.latest[FOREVER] = before, self.new_text("outside")
        self.possible[FOREVER] = {self.latest[FOREVER]}
        populate(self.origin, {"forever/new": self.latest[FOREVER]})
        os.rename(self.origin / "forever/new", self.origin / FOREVER)
        assert peer.mount.exec(f"cat {FOREVER}").stdout == before

    def on_evict(self, node):
        """Pinned files that the node has read are not fetched again."""
        peer = self.peers[node]
        pinned = [path for path in FILES if word(path) == "pin"]
        for path in pinned:
            self.take_over(node, path)
        self.on_look(node, "pin", True)
        # What an evicted `ttl=forever` file reads as, once it has changed, is not promised.
        peer.mount.evict(*["pin"] if peer.forever else [])
        with self.meter.watch("read", "pin/*") as fetched:
            for path in filter(self.latest.get, pinned):
                assert peer.mount.sh(f"dd if={path} iflag=direct").stdout == self.latest[path]
        assert fetched.seen == [], "a pinned file was evicted"

    def on_restart(self, node, how):
        """Only a mount of the same state, after a kill, keeps `local` files and holds on."""
        peer = self.peers[node]
        if how == "umount":
            peer.mount.umount("--timeout", PATIENCE)
        else:
            peer.mount.kill()
            self.kills += 1
        if how == "recover":
            stagefs("recover", "--state", peer.mount.state)
        if how != "kill":
            self.settle(node, peer.unflushed)
            peer.start_afresh()
        peer.mount.start()

    def finish(self):
        for node in NODES:
            self.on_sync(node, "")
        self.judge_origin()
        for node in NODES:
            for directory in DIRECTORIES:
                self.on_look(node, directory, True)
            self.peers[node].mount.umount()
        self.judge_origin()
        stagefs("unpack", "--remove", self.origin)
        files = {path: text for path, text in contents(self.origin).items()
                 if text is not None and path not in LOGS}
        assert files == {path: text for path, text in self.latest.items() if text}

    def discard(self):
        for peer in self.peers:
            peer.mount.process.kill()
            peer.mount.process.wait()
            run("umount", "--lazy", peer.mount.point, status=None)
        self.meter.close()
        self.meter.process.terminate()
        self.meter.process.wait()
        shutil.rmtree(self.top)


def replay_pair(mount, settings, *steps):
    """Runs a script. If it fails, prints the steps so far as a call of this function."""
    pair = Pair(mount, **settings)
    try:
        for step in steps:
            pair.step(*step)
        pair.finish()
    except AssertionError:
        print(f"replay_pair(mount, {', '.join(map(repr, pair.script))})")
        raise
    finally:
        pair.discard()
