"""The users of root's shared mount: their commands, and their shares of the cache."""

import errno
import json
import os

import pytest

from harness import OTHER_USER, USER, contents, random_bytes, stagefs
from harness.faults import MIB
from harness.mount import make_directory

ANN, BOB = USER, OTHER_USER


@pytest.fixture
def shared(mount, meter, origin, io):
    """A mount with a directory for each of two users, and with its state in root's home."""
    make_directory(origin / "ann", ANN)
    make_directory(origin / "bob", BOB)

    def new(**options):
        return mount(**{"origin": meter, "allow_other": True, "flush_delay": "1h", "state": None,
                        **options})
    return new


def status(m, user):
    return json.loads(stagefs("status", "--json", m.point, user=user).stdout)


def pending(m, user):
    return {row["path"] for row in json.loads(m.stagefs("pending", "--json", cwd=m.point,
                                                        user=user).stdout)}


def files(directory):
    return sorted(name for name in os.listdir(directory) if not name.startswith("."))


def test_exec_and_sync_flush_the_users_own_files(shared, origin):
    m = shared(rules="*.held hold")
    m.sh("echo b >bob/secret; echo b >bob/secret.held", user=BOB)
    m.sh("echo a >ann/early; stagefs exec -- sh -c 'echo a >ann/task; echo a' >ann/out", user=ANN)
    assert contents(origin / "ann") == {"task": "a\n", "out": "a\n"}
    assert pending(m, ANN) - {"ann"} == {"ann/early"}
    assert pending(m, BOB) - {"bob"} == {"bob/secret", "bob/secret.held"}
    assert [status(m, user)["pending"]["bytes"] for user in (ANN, BOB, None)] == [2, 4, 6]
    for path in "bob/secret.held", "bob", "":
        m.sync(path, user=ANN)
    assert files(origin / "ann") == ["early", "out", "task"] and files(origin / "bob") == []
    m.sh("mkdir ann/d; echo a >ann/d/f; stagefs sync ann; mv ann/d ann/e; stagefs sync ann/e/f",
         user=ANN)
    assert contents(origin / "ann/e") == {"f": "a\n"}
    m.sync(user=BOB)
    assert files(origin / "bob") == ["secret", "secret.held"]


@pytest.mark.once
def test_failures_and_conflicts_are_told_to_their_user_alone(shared, meter, origin):
    m = shared(ttl="1h")
    m.sh("echo b >bob/secret-refused; echo b >bob/secret-twice", user=BOB)
    m.sh("echo a >ann/f", user=ANN)
    (origin / "bob/secret-twice").write_text("theirs")
    m.sh("sync bob/secret-twice", user=BOB, status=None)
    with meter.refuse("create", "bob/*", errno.EDQUOT):
        m.sh("sync bob/secret-refused", user=BOB, status=1)
        assert m.sync(user=ANN).stderr == ""
        for command in ["status"], ["status", "--json"], ["status", "--prometheus"], ["pending"]:
            assert "secret" not in stagefs(*command, m.point, user=ANN).stdout
        assert set(status(m, ANN)["counts"].values()) == {0}
        for user in BOB, None:
            assert [(key, row["path"]) for key in ("failed", "conflicts")
                    for row in status(m, user)[key]] == [("failed", "bob/secret-refused"),
                                                         ("conflicts", "bob/secret-twice")]
        m.kill()
        m.start()
        assert m.sync(user=ANN).stderr == ""
        said = m.sync(user=BOB, status=1).stderr
        assert "bob/secret-refused: Disk quota" in said and "conflict on bob/secret-twice" in said


@pytest.mark.once
def test_a_sync_fails_for_a_change_that_is_part_of_a_colleagues_refused_file(shared, meter, origin):
    m = shared()
    m.sh("echo b >bob/common; chmod 666 bob/common", user=BOB)
    with meter.refuse("create", "bob/*", errno.EDQUOT):
        m.sh("echo a >>bob/common", user=ANN)
        said = m.sync(user=ANN, status=1).stderr
        assert "another user's change" in said and "quota" in said and "common" not in said
    m.sync(user=ANN)
    assert (origin / "bob/common").read_text() == "b\na\n"


@pytest.mark.once
def test_users_change_no_setting_and_reach_no_private_mount(shared, mount, work):
    m = shared(max_ops=9000)
    for command in (["set", "--max-ops", 0], ["set", "--log", work / "log"], ["evict"],
                    ["umount"]):
        assert "only root" in stagefs(*command, m.point, user=ANN, status=1).stderr
    assert m.status()["sent"]["max_ops"] == 9000 and not (work / "log").exists()
    assert "only its owner" in stagefs("status", mount().point, user=ANN, status=1).stderr


@pytest.mark.parametrize("writer", ["head -c 20M /dev/zero >bob/big",
                                    "for i in $(seq 80); do head -c 256K /dev/zero >bob/$i; done"],
                         ids=["one-file", "many-files"])
def test_a_full_quota_leaves_half_of_the_cache_to_others(shared, meter, origin, work, io, writer):
    m = shared(cache_size="8M", io="auto" if io == "passthrough" else io)
    data = random_bytes(12 * MIB, 1)
    (work / "data").write_bytes(data)
    with meter.refuse("create", "bob/*", errno.EDQUOT):
        said = m.sh(writer, user=BOB, status=1).stderr
        assert "Disk quota exceeded" in said
        assert 2 * MIB < m.status()["cache"]["unflushed"] <= 4 * MIB
        m.exec(f"cp {work}/data ann/copy", user=ANN)
        assert (origin / "ann/copy").read_bytes() == data
    kept = {name: (m / "bob" / name).stat().st_size for name in files(m / "bob")}
    m.sync(user=BOB)
    assert {name: (origin / "bob" / name).stat().st_size for name in files(origin / "bob")} == kept
    before = meter.counts()
    m.exec(writer, user=BOB)
    assert meter.counts(since=before)["bytes_written"] < 2 * 20 * MIB


@pytest.mark.once
def test_a_large_file_does_not_wait_for_another_users_flush(shared, meter, origin):
    m = shared(cache_size="8M", io="daemon")
    with meter.hold("create", "bob/*") as held:
        slow = m.spawn("echo b >bob/f", task=True, user=BOB)
        held.wait()
        m.exec("head -c 12M /dev/zero >ann/big", user=ANN)
        assert (origin / "ann/big").stat().st_size == 12 * MIB
    assert slow.wait() == 0
