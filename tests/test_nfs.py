"""The promises on a real NFS 4.2 server, in a guest.

/export is the server's directory. /nfs/a and /nfs/b are two client mounts of it that share no
cache, and /a and /b are stagefs mounts over them. Delegations are off, since the server sees one
client and would not recall them.
"""

import difflib
import json
import os
import re

import pytest

from harness.access_cases import PRIVATE, SHARED
from harness.guest import Guest, find
from harness.people import GROUP, PASSWD, as_bash, assert_same_transcript

pytestmark = [pytest.mark.slow, pytest.mark.once, pytest.mark.unsanitized,
              pytest.mark.timeout(1800)]

SERVE = f"""
printf 'root:x:0:0::/:/bin/sh\\nuser:x:1000:1000::/tmp:/bin/sh\\n' >/etc/passwd
printf 'root:x:0:\\nuser:x:1000:\\n' >/etc/group
printf '{PASSWD}' >>/etc/passwd; printf '{GROUP}' >>/etc/group
echo '127.0.0.1 localhost' >/etc/hosts
echo 0 >/proc/sys/fs/leases-enable
mkdir -p /export /var/lib/nfs/v4recovery /nfs/a /nfs/b /a /b
touch /etc/exports /var/lib/nfs/etab /var/lib/nfs/rmtab
mount -t tmpfs tmpfs /export
mkdir /export/squashed /export/small
mount -t tmpfs tmpfs /export/squashed
mount -t tmpfs -o size=1M tmpfs /export/small
mount -t nfsd nfsd /proc/fs/nfsd
exportfs -o rw,sync,fsid=0,no_root_squash 127.0.0.1:/export
exportfs -o rw,sync,fsid=1,root_squash 127.0.0.1:/export/squashed
exportfs -o rw,sync,fsid=2,no_root_squash 127.0.0.1:/export/small
rpc.mountd -N 2 -N 3 --no-udp --no-tcp
echo -3 >/proc/fs/nfsd/versions
echo 10 >/proc/fs/nfsd/nfsv4gracetime
echo tcp 2049 >/proc/fs/nfsd/portlist
echo 8 >/proc/fs/nfsd/threads
for client in a b; do
    mount -t nfs4 -o vers=4.2,addr=127.0.0.1,clientaddr=127.0.0.1,nosharecache \\
        127.0.0.1:/ /nfs/$client
done
touch /nfs/a/ready
echo '*.log log' >/tmp/rules
"""


@pytest.fixture(scope="module")
def guest(request, tmp_path_factory):
    build = request.config.option.build
    made = Guest(tmp_path_factory.mktemp("guest"), os.environ.get("GUEST_KERNEL", "/"),
                 ["fuse", "nfsd", "nfsv4"],
                 [build / "stagefs", build / "bench/storm", find("exportfs", "nfs-kernel-server"),
                  find("rpc.mountd", "nfs-kernel-server"), find("setpriv", "util-linux"),
                  find("setfacl", "acl"), find("getfacl", "acl"), find("flock", "util-linux")])
    yield made
    made.close()


@pytest.fixture
def nfs(guest):
    if not guest.booted:
        guest.sh(SERVE)
    yield guest
    guest.sh("for point in /a /b; do stagefs umount --force --timeout 20s $point || true; done")


def mount_both(nfs, name, options="--ttl 1h --flush-delay 1h"):
    nfs.sh(f"""
        mkdir -p /nfs/a/{name}
        ls /nfs/b
        for node in a b; do
            stagefs mount --state $(mktemp -d -p /dev/shm) --rules /tmp/rules {options} \\
                /nfs/$node/{name} /$node
        done""")


def task(nfs, node, script, status=0):
    __tracebackhide__ = True
    return nfs.sh(f"cd /{node}; stagefs exec -- bash -ec '{script}'", status)


def test_the_client_mounts_share_no_cache(nfs):
    assert nfs.sh("""
        echo 1 >/nfs/a/probe; ls /nfs/b >/dev/null; stat -c %s /nfs/b/probe
        echo 2 >>/nfs/a/probe; stat -c %s /nfs/b/probe /export/probe""") == "2\n2\n4\n"


def test_tasks_hand_files_to_each_other(nfs):
    mount_both(nfs, "handoff")
    task(nfs, "a", "mkdir -p run/d; echo 0 >run/d/count")
    for turn in range(1, 9):
        # Each looks for the other's next file too early, so that its NFS client remembers a miss.
        task(nfs, "ab"[turn % 2], f"""cd run/d; test $(cat count) = {turn - 1}
            test {turn} = 1 || test -e step{turn - 1}; test ! -e step{turn + 1}
            test $(ls | wc -l) = {turn}; echo {turn} >count; : >step{turn}""")
    assert nfs.sh("cd /export/handoff/run/d; cat count; ls -A | wc -l") == "8\n9\n"


@pytest.mark.parametrize("away", ["rm -r", "mv -t old"])
def test_a_directory_that_is_made_again_is_the_new_one(nfs, away):
    mount_both(nfs, "again-" + away[:2])
    task(nfs, "a", "mkdir -p old run/d; echo first >run/d/f")
    assert task(nfs, "b", "cat run/d/f") == "first\n"
    task(nfs, "a", f"{away} run; mkdir -p run/d; echo second >run/d/f")
    assert task(nfs, "b", "cat run/d/f; echo third >run/d/g") == "second\n"
    assert task(nfs, "a", "cat run/d/*") == "second\nthird\n"


def test_two_nodes_share_a_log(nfs):
    mount_both(nfs, "log", "--flush-delay 10ms")
    nfs.sh("""
        for node in a b; do
            for i in $(seq 300); do
                echo "$node $i" >>/$node/run.log
                if ((i % 10 == 0)); then stagefs sync /$node; fi
            done &
        done
        wait -n; wait -n""")
    lines = nfs.sh("cat /export/log/*").splitlines()
    for node in "ab":
        assert [int(line[2:]) for line in lines if line[0] == node] == [*range(1, 301)]
    assert len(lines) == 600


@pytest.mark.parametrize("before", ["true", "echo old >/nfs/a/$d/f"], ids=["created", "changed"])
def test_a_conflict_keeps_both(nfs, before):
    name = "conflict-" + before[:4]
    mount_both(nfs, name)
    nfs.sh(f"d={name}; {before}; ls /a /b; echo one >/a/f; echo two >/b/f; stagefs sync /a")
    assert "f.conflict-" in nfs.sh("stagefs sync /b", status=1)
    assert nfs.sh(f"cd /export/{name}; cat f f.conflict-*; ls -A | wc -l") == "one\ntwo\n2\n"


def test_files_are_extended_and_changed_in_place(nfs):
    mount_both(nfs, "squashed/grown", "--rule '*.db inplace'")
    task(nfs, "a", "head -c 300000 /dev/zero | tr -c y x | tee f >t.db; echo 1 >small.db")
    inodes = nfs.sh("stat -c %i /export/squashed/grown/*")
    for node in "ba":
        task(nfs, node, f"echo {node} >>f; echo {node} >small.db; "
                        f"echo {node} | dd of=t.db bs=1 seek={ord(node) * 1000} conv=notrunc")
    assert nfs.sh("stat -c %i /export/squashed/grown/*") == inodes
    task(nfs, "b", "stat f")
    nfs.sh("echo one >>/a/f; echo two >>/b/f; stagefs sync /a")
    assert "f.conflict-" in nfs.sh("stagefs sync /b", status=1)
    assert nfs.sh("cd /export/squashed/grown; cat f f.conflict-* t.db small.db | tr -s x"
                  ).split() == "xb a one xb a two xa xb xa".split()


def test_a_file_that_is_replaced_in_mid_read_gives_one_version(nfs):
    mount_both(nfs, "replaced")
    task(nfs, "a", "head -c 40000000 /dev/zero >f")
    read = nfs.sh("""
        exec 3</b/f; head -c 4096 <&3 >/dev/null
        head -c 40000000 /dev/zero | tr '\\0' x >/a/f; stagefs sync /a
        if cat <&3 >/tmp/rest; then stat -c %s /tmp/rest; fi
        tr -d '\\0' </tmp/rest | wc -c; rm /tmp/rest""").splitlines()
    assert read[-1] == "0" and ("Stale" in read[0] or read[0] == str(40000000 - 4096))


def test_a_squashed_root_still_flushes_and_drops_set_id_bits(nfs):
    mount_both(nfs, "squashed/root")
    task(nfs, "a", "mkdir d; echo 1 >d/f; chmod 4755 d/f; ln -s f d/l; : >d/e; echo 1 >>d/a.log")
    task(nfs, "a", "echo 2 >>d/f; echo 2 >>d/a.log; mv d/e d/g")
    assert nfs.sh("cd /export/squashed/root/d; stat -c '%u %a' f; cat f a.log; ls -A").split() == [
        "65534", "755", "1", "2", "1", "2", "a.log", "f", "g", "l"]


def test_under_root_squash_a_daemon_for_a_user_writes_as_that_user(nfs):
    listing = nfs.sh("""
        mkdir -m 700 /export/squashed/home; chown 1000:1000 /export/squashed/home /a
        ls /nfs/a/squashed >/dev/null
        stagefs mount --user user /nfs/a/squashed/home /a
        su user -c 'mkdir /a/d; echo data >/a/d/f; chmod 555 /a/d'
        stagefs umount /a; chown 0:0 /a
        cd /export/squashed/home; stat -c '%u %a' d d/f; cat d/f""")
    assert listing.splitlines() == ["1000 555", "1000 644", "data"]


def compare_with_direct_nfs(nfs, name, case, options):
    """Under root squash, with ACLs that are set at the server."""
    __tracebackhide__ = True
    setup, script = case
    top = "squashed/" + name.replace(" ", "-")
    nfs.sh("".join(f"mkdir -p /export/{top}/{side}; cd /export/{top}/{side}\n{setup}\n"
                   for side in ("direct", "staged")) + f"""
        ls /nfs/a/squashed /nfs/b/squashed; chown ann /a
        stagefs mount --flush-delay 1h {options} /nfs/a/{top}/staged /a""")
    assert_same_transcript(nfs.sh(as_bash(script, top="/a")),
                           nfs.sh(as_bash(script, top=f"/nfs/b/{top}/direct")))
    nfs.sh("stagefs umount /a; chown 0 /a")
    staged, direct = (nfs.sh(f"""cd /export/{top}/{side}; find . ! -type l | sort | xargs getfacl
        find . -type f | sort | xargs md5sum""") for side in ("staged", "direct"))
    assert staged == direct, "\n".join(difflib.unified_diff(direct.split("\n"), staged.split("\n"),
                                                            n=8))


@pytest.mark.parametrize("case", SHARED)
def test_a_root_daemon_gives_each_user_what_nfs_would(nfs, case):
    compare_with_direct_nfs(nfs, f"shared {case}", SHARED[case], "--allow-other")


@pytest.mark.parametrize("case", PRIVATE)
def test_a_private_mount_gives_its_owner_what_nfs_would(nfs, case):
    compare_with_direct_nfs(nfs, f"private {case}", PRIVATE[case], "--user ann")


@pytest.mark.parametrize("case", ["inherited", "kept"])
def test_a_root_daemon_passes_acls_on_as_nfs_would(nfs, case):
    compare_with_direct_nfs(nfs, f"shared {case}", PRIVATE[case], "--allow-other")


def test_a_root_daemon_serves_a_home_that_root_cannot_enter(nfs):
    compare_with_direct_nfs(nfs, "homes", ("""
        mkdir -m 700 home; mkdir home/d; echo old >home/d/f; chown -R ann:ann home""", """
        ann: ls home; cat home/d/f; echo new >home/d/f; mkdir home/e; mv home/d/f home/e
        bob! cat home/e/f
        ann: ln -s f home/e/l; rmdir home/d; stat -c %U home/e/f"""), "--allow-other")


def test_a_full_server_is_reported_and_nothing_is_lost(nfs):
    mount_both(nfs, "small/full")
    nfs.sh("head -c 2000000 /dev/urandom | tee /tmp/big >/a/big")
    assert re.search("big.*No space left", nfs.sh("stagefs sync /a", status=1))
    assert nfs.sh("ls -A /export/small/full") == ""
    nfs.sh("mount -o remount,size=8M /export/small; stagefs sync /a; "
           "cmp /tmp/big /export/small/full/big")


def test_a_server_that_stops_stalls_only_what_needs_it(nfs):
    mount_both(nfs, "stopped")
    nfs.sh("""
        echo input >/nfs/b/stopped/in; ls -l /a; mkdir /a/job
        ip link set lo down
        trap 'ip link set lo up' EXIT
        cat /a/in & sleep 2
        echo result >/a/job/f; stagefs status --json /a
        kill -9 $!; wait $! || test $? = 137""")
    assert nfs.sh("stagefs sync /a; cat /export/stopped/job/f /a/in") == "result\ninput\n"


def rpc_counts(nfs):
    text = nfs.sh("cat /proc/self/mountstats").split("mounted on /nfs/a ")[1].split("device ")[0]
    return {name: int(count) for name, count in re.findall(r"^\s+([A-Z_]+): (\d+) ", text, re.M)}


def test_the_storm_costs_fewer_rpcs(nfs):
    tasks, costs = 300, {}
    for side, wrapper in ("direct", ""), ("staged", "stagefs run --profile swift . $PWD --"):
        nfs.sh(f"""mkdir -p /export/{side}/run/shared/in; cd /export/{side}/run/shared/in
            for i in $(seq 0 9); do head -c 65536 /dev/urandom >$i; done; ls /nfs/a""")
        before = rpc_counts(nfs)
        nfs.sh(f"cd /nfs/a/{side}; {wrapper} storm $PWD/run {tasks} 8")
        costs[side] = {name: round((count - before[name]) / tasks, 2)
                       for name, count in rpc_counts(nfs).items() if count > before[name]}
        costs[side]["all"] = round(sum(costs[side].values()), 2)
    print(json.dumps(costs, indent=1))
    files = [nfs.sh(f"cd /export/{side}; find . -type f | sort") for side in costs]
    assert files[0] == files[1] and files[0].count("\n") == 3 * tasks + 10
    assert costs["staged"]["WRITE"] <= 2.1 and costs["staged"]["all"] < costs["direct"]["all"] / 2


def test_of_two_nodes_that_make_one_name_neither_loses(nfs):
    mount_both(nfs, "claims")
    nfs.sh("""
        for i in $(seq 10); do echo a >/a/f$i.x; echo b >/b/f$i.x; done
        stagefs sync /a & stagefs sync /b || true; wait""")
    assert nfs.sh("cd /export/claims; for i in $(seq 10); do sort f$i.* | xargs; done") \
        == "a b\n" * 10


def test_a_tree_moves_into_another_export(nfs):
    mount_both(nfs, "")
    task(nfs, "a", "mkdir -p tree/sub; echo text >tree/sub/f; ln tree/sub/f tree/g")
    task(nfs, "a", "mv tree small/tree")
    assert nfs.sh("""cd /export; test ! -e tree; cat small/tree/sub/f; stat -c %h small/tree/g
                     rm -r small/tree""") == "text\n2\n"


COUNTER = """
cd {}; for i in 1 2 3 4 5; do
    (flock 9; echo $$ >&9; n=$(cat n); echo $((n + 1)) >n) 9>n.lock
done"""


def test_locks_hold_between_clients(nfs):
    mount_both(nfs, "locks", "--ttl 1h --flush-delay 1h --profile batch")
    nfs.sh("""
        cd /a; echo 0 >n; stagefs sync /a; mkfifo /tmp/held /tmp/go
        flock x.lock sh -c 'echo >/tmp/held; read line </tmp/go' & read -t 60 <>/tmp/held
        for lock in /b/x.lock /nfs/b/locks/x.lock; do
            echo rewritten >/b/x.lock
            if flock -n $lock true; then exit 1; fi
        done
        echo >/tmp/go; wait; flock /b/x.lock true""")
    nfs.sh("".join(f"({COUNTER.format(place)}) & " for place in ("/a", "/b", "/a", "/b"))
           + "wait; stagefs sync /a; stagefs sync /b")
    assert nfs.sh("cd /export/locks; cat n; ls -A").split() == ["20", "n", "n.lock", "x.lock"]
