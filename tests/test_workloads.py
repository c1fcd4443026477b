"""Real programs in a mount."""

import os

import pytest

from harness import SOURCE, USER, assert_same_tree, run, sh, snapshot

WORKLOAD = SOURCE / "examples/workload.sh"
GIT = "git -c user.name=test -c user.email=test@localhost -c gc.autoDetach=false"


def test_the_quickstart(work, io):
    (work / "tmp").mkdir()
    output = run(SOURCE / "examples/quickstart.sh", 20, "--io", io, env={"TMPDIR": work / "tmp"})
    rows = {line.split()[0]: line.split()[1:] for line in output.stdout.splitlines()[4:]}
    assert rows["symlink"][:2] == ["40", "0"]
    assert int(rows["all"][0]) > int(rows["all"][1]) > 0
    assert output.stderr == "" and os.listdir(work / "tmp") == []


@pytest.mark.concurrent
def test_job_directories_and_symlinks_cost_the_origin_no_change(mount, meter, origin):
    tasks = 30
    run(WORKLOAD, "prepare", origin / "run")
    mounted = mount(origin=meter, flush_delay="1h")
    watched = meter.watch("mkdir rmdir create symlink link rename unlink setattr", "run/jobs/*/*")
    run(WORKLOAD, "run", mounted / "run", tasks, 8)
    mounted.umount()
    run(WORKLOAD, "check", origin / "run", tasks)
    counts = meter.counts()
    assert watched.seen == []
    assert counts["symlink"] == counts["rmdir"] == 0
    assert counts["write"] <= 2.1 * tasks


@pytest.mark.parametrize("delay", ["0s", pytest.param("5s", marks=pytest.mark.slow)])
def test_a_source_tree_is_unpacked_built_and_committed(mount, origin, work, build, delay):
    sh(f"tar -czf source.tar.gz -C {SOURCE} util cache stage fs cli tests -C {build} config.h")
    (work / "Makefile").write_text(
        "sources := util/map.c util/pool.c util/text.c util/units.c util/file.c\n"
        "libutil.a: $(sources:.c=.o); ar rcs $@ $^\n"
        "CPPFLAGS = -I. -D_GNU_SOURCE -include config.h -MMD\n")
    mounted = mount(flush_delay=delay)
    mounted.sh(f"""tar -xzf {work}/source.tar.gz; cp {work}/Makefile .; make -j4; make -q
                   {GIT} init -q; {GIT} add -A; {GIT} commit -qm first
                   {GIT} mv stage moved; {GIT} rm -qr fs; {GIT} commit -qm second; {GIT} gc -q""")
    shown = snapshot(mounted)
    mounted.umount()
    assert_same_tree(origin, shown)
    assert sh("make -q; git fsck --strict; git status --porcelain; git log --format=%s",
              cwd=origin).stdout == "second\nfirst\n"


def test_an_ordinary_user_works_in_a_mount_over_its_own_origin(mount, origin):
    (origin / "input").write_text("3\n1\n2\n")
    mounted = mount(user=USER, at=origin, flush_delay="1h")
    mounted.sh("mkdir out; sort input >out/sorted; sed -i s/2/two/ out/sorted")
    mounted.umount()
    assert (origin / "out/sorted").read_text() == "1\ntwo\n3\n"


def test_sqlite_commits_reach_the_origin(mount, origin):
    query = "/usr/bin/python3 -c \"import sqlite3; db = sqlite3.connect('db'); {}\""
    mounted = mount(flush_delay="1h")
    mounted.sh(query.format(
        "db.executescript('pragma journal_mode=wal; create table t(n);' + "
        "'insert into t values(random());' * 20); db.close()"))
    mounted.sync()
    assert sh(query.format("print(*db.execute('select count(*) from t'), "
                           "*db.execute('pragma integrity_check'))"),
              cwd=origin).stdout == "(20,) ('ok',)\n"
