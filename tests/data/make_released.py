"""Makes the archive of stored data that test_released_formats.py opens. As root:

    git worktree add /tmp/release 200f509
    meson setup /tmp/release/build /tmp/release && ninja -C /tmp/release/build
    PYTHONPATH=tests python3 tests/data/make_released.py /tmp/release/build \\
        tests/data/release-200f509.tar.gz

An archive is made once, by the release that it is named for. A new format adds another.

    store/, inodes.json   the origin at the kill, and its inode numbers
    state/                the killed daemon's state
    expected/             a plain directory that took the same steps
    packs/, unpacked/     an origin with packs, and the tree that they hold
"""

import errno
import os
import signal
import socket
import stat
import sys
from pathlib import Path

from harness import Meter, Mount, populate, sh
from harness.mount import make_directory
from harness.released import EXPECTED, ORIGIN, PACKS, POINT, STATE, STORE, UNPACKED, new_store, save
from harness.sandbox import Sandbox, check, libc
from harness.tree import walk

CLONE_NEWUTS = 0x4000000
RULES = "*.log log\njob/** hold\n*.done marker\n*/out/** pack\n*.local local\n"

INPUTS = """
mkdir -p in/dir/deep in/gone/deep r job clash p1/out p2/out p3/out
for name in kept edited replaced removed moved a b mode mtime linked dir/deep/f gone/deep/f; do
    echo "was $name" >in/$name
done
seq 400000 | cut -c1 >in/large
ln -s kept in/symlink
echo earlier >r/run.log
mkdir cut-{write,publish,append,rename,mkdir,unlink,chmod,link}-{before,after}
for each in cut-*; do echo "was $each" >$each/old; echo earlier >$each/a.log; done
"""
FLUSHED = "echo sent >>r/run.log; echo flushed >r/flushed; echo archived >p1/out/f"
UNFLUSHED = """
mkdir -p new/deep new/hollow; echo new >new/deep/f; : >new/empty; ln -s deep/f new/symlink
echo odd >new/$'\\xff\\n\\xc3\\xa9'; mkfifo new/fifo
echo twins >new/one; ln new/one new/two; ln in/linked new/linked
echo head >new/sparse; truncate -s 3M new/sparse; echo tail >>new/sparse
echo x >new/xattrs; setfattr -n user.text -v value new/xattrs
setfattr -n user.bytes -v 0x00ff00 new/xattrs
chmod 750 new/deep; chmod 600 in/mode; touch -d @1000000000.123456789 in/mtime
echo more >>in/edited; echo other >in/replaced; rm in/removed; rm -r in/gone
printf patch | dd of=in/large bs=1 seek=500000 conv=notrunc status=none
mv in/moved new/moved; mv in/dir in/renamed; mv in/a in/c; mv in/b in/a; mv in/c in/b
ln -sfn edited in/symlink
echo unsent >>r/run.log; echo first >>r/new.log
echo held >job/f; echo result >r/result; echo ok >r/task.done; echo mine >r/f.local
mkdir p2/out/d; echo waiting >p2/out/d/f; ln -s d/f p2/out/l
"""
# A change in each of two directories, and the request of its flush that the kill interrupts. The
# origin carries it out in the second only.
CUTS = {
    "write": ("echo new >old", "write"), "publish": ("echo new >old", "rename"),
    "append": ("echo appended >>a.log", "write"), "rename": ("mv old new", "rename"),
    "mkdir": ("mkdir d; echo new >d/f", "mkdir"), "unlink": ("rm old", "unlink"),
    "chmod": ("chmod 600 old", "setattr"), "link": ("ln old new", "link"),
}
PACKED = ["""
mkdir -p out/d/hollow; echo first >out/twice; : >out/empty; seq 20000 >out/d/long
echo x >out/d/tool; chmod 751 out/d/tool; ln -s d/long out/symlink
echo odd >out/$'\\xff\\n\\xc3\\xa9'
long=$(printf %0200d 0); mkdir out/$long; echo deep >out/$long/$long
""", "echo second >>out/twice; echo later >out/d/later"]


def copy_mtimes(seen, plain):
    for name, path, st in walk(plain):
        if stat.S_ISREG(st.st_mode) and (seen / name).exists():
            os.utime(path, ns=(st.st_atime_ns, (seen / name).stat().st_mtime_ns))


def start(box, origin, rules, state, **options):
    (box.work / "rules").write_text(rules)
    return Mount(origin, make_directory(POINT), box.logs / "mount", rules=box.work / "rules",
                 state=state, flush_delay="1h", ttl="1h", io="daemon", **options).start()


def make_packs(box):
    mount = start(box, make_directory(PACKS), "out/** pack", box.work / "state")
    for script in PACKED:
        sh(script, cwd=make_directory(UNPACKED))
        mount.sh(script)
        mount.sync()
    copy_mtimes(POINT, UNPACKED)
    mount.umount()


def make_state(box):
    def both(script, cwd=""):
        sh(script, cwd=EXPECTED / cwd)
        mount.sh(script, cwd=cwd)

    for top in new_store(), make_directory(EXPECTED):
        sh(INPUTS, cwd=top)
    meter = Meter(STORE, ORIGIN, box.logs / "meter")
    # in/large is over a quarter of this cache, and so is changed without being fetched.
    mount = start(box, meter, RULES, STATE, xattrs=True, cache_size="3M")
    both(FLUSHED)
    mount.sync()
    mount.evict("p1")

    mount.sh("echo ours >clash/f")
    populate(STORE, {"clash/f": "theirs\n"})
    mount.sh("sync clash/f", status=1)
    populate(EXPECTED, {"clash/f": "theirs\n", "clash/f.conflict-node1-1": "ours\n"})

    both(UNFLUSHED)
    (EXPECTED / "r/f.local").unlink()
    cuts = [(f"cut-{name}-{when}", script, kind, errno.EIO if when == "before" else 0)
            for name, (script, kind) in CUTS.items() for when in ("before", "after")]
    cuts.append(("p3", "echo gathered >out/f; echo too >out/g", "write", errno.EIO))
    for directory, script, _, _ in cuts:
        both(script, directory)
    populate(EXPECTED, {"new/open": "still being written"})
    writer = os.open(mount / "new/open", os.O_WRONLY | os.O_CREAT, 0o644)
    os.write(writer, b"still being written")
    copy_mtimes(POINT, EXPECTED)

    holds = []
    for directory, _, kind, verdict in cuts:
        held = meter.hold(kind, directory + "/*")
        mount.spawn(f"stagefs sync {directory} 2>/dev/null")
        held.wait()
        holds.append((held, verdict))
    os.kill(mount.pid, signal.SIGKILL)
    for held, verdict in holds:
        held.end(verdict)
    mount.process.wait()


def main(build, archive):
    check(libc.unshare(CLONE_NEWUTS), "unshare")
    socket.sethostname("node1")
    box = Sandbox(build, 120)
    try:
        make_packs(box)
        make_state(box)
        save(archive)
    finally:
        print(*box.close().values(), sep="\n", file=sys.stderr)


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:]))
