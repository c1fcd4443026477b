"""The rule `pack`."""

import errno
import os

import pytest

from harness import (
    SOURCE, assert_same_tree, contents, populate, random_bytes, run, snapshot, stagefs,
    wait_for_contents, wait_until,
)

RULES = "out/** pack"


def packs(directory):
    return sorted(directory.glob("out/stagefs-*.tar"))


def test_a_thousand_files_cost_at_most_twenty_changes(mount, meter, work):
    fs = mount(origin=meter, rules=RULES, flush_delay="1h")
    populate(fs, {f"out/{i % 50}/{i}": f"result {i}\n" for i in range(1000)})
    written = snapshot(fs / "out")
    fs.sync()
    print(meter.counts())
    assert meter.counts()["changes"] <= 20

    (work / "by-tar").mkdir()
    for pack in packs(meter.directory):
        assert run("tar", "-C", "by-tar", "-xf", pack, "--exclude=.stagefs-index").stderr == ""
    assert_same_tree(work / "by-tar", written)
    stagefs("unpack", "--remove", meter.directory)
    assert_same_tree(meter.directory / "out", written)


def test_packed_files_stay_readable_on_their_node(mount, origin):
    fs = mount(rules=RULES, flush_delay="10ms", ttl="0")
    fs.sh("mkdir -p out/d; echo x >out/d/f")
    wait_until(lambda: packs(origin), "the pack")
    assert not (origin / "out/d/f").exists()
    assert fs.exec("ls out/d; cat out/d/f").stdout == "f\nx\n"


@pytest.mark.parametrize("unpacked", [False, True])
def test_an_evicted_file_is_fetched_again(mount, origin, unpacked):
    fs = mount(rules=RULES)
    fs.sh("mkdir -p out/d; echo x >out/d/f; echo y >out/g")
    fs.sync()
    fs.evict()
    if unpacked:
        stagefs("unpack", "--remove", origin)
    assert fs.exec("dd if=out/d/f iflag=direct status=none; cat out/g").stdout == "x\ny\n"


def test_an_unpacked_file_is_an_ordinary_one_to_the_mount_that_packed_it(mount, origin):
    fs = mount(rules=RULES)
    fs.exec("mkdir out; echo x >out/f; echo x >out/g")
    stagefs("unpack", "--remove", origin)
    (origin / "out/f").write_text("changed")
    assert fs.exec("cat out/f; rm out/g").stdout == "changed"
    assert contents(origin / "out") == {"f": "changed"}


def test_a_marker_waits_for_the_pack(mount, meter):
    fs = mount(origin=meter, rules=RULES + "\n*.done marker")
    with meter.refuse("write", "out/*", errno.EDQUOT):
        fs.exec("mkdir out; echo x >out/f; touch t.done", status=75)
        assert not (meter.directory / "t.done").exists()
    fs.sync()
    assert packs(meter.directory) and (meter.directory / "t.done").exists()


def test_a_lost_pack_is_never_read_as_an_empty_file(mount, origin):
    fs = mount(rules=RULES)
    fs.exec("mkdir out; echo x >out/f")
    fs.evict()
    packs(origin)[0].unlink()
    assert fs.exec("dd if=out/f iflag=direct status=none", status=1).stdout == ""


def test_odd_names_and_modes_come_back(mount, origin):
    fs = mount(rules=RULES, flush_delay="1h")
    populate(fs, {"out/é：%#\n": "a", "out/" + os.fsdecode(b"\xff"): "b", "out/empty": "",
                  f"out/{'d' * 255}/{'f' * 255}": "c"})
    fs.sh("chmod 751 out/empty; ln -s empty out/link; mkdir out/hollow")
    written = snapshot(fs)
    fs.umount()
    stagefs("unpack", "--remove", origin)
    assert_same_tree(origin, written)


def test_the_last_version_wins_across_nodes(mount, origin):
    one, other = (mount(rules=RULES, flush_delay="1h") for _ in range(2))
    one.exec("mkdir -p out; echo 1 >out/f; echo 1 >out/g")
    one.exec("echo 2 >>out/g")
    other.exec("echo 2 >out/f")
    stagefs("unpack", "--remove", origin)
    assert contents(origin / "out") == {"f": "2\n", "g": "1\n2\n"}


def test_a_tasks_last_file_is_packed_too(mount, origin):
    fs = mount(rules=RULES)
    fs.sh("mkdir out; for i in {1..100}; do stagefs exec -- sh -c \"echo $i >out/$i\"; done")
    assert [name for name in os.listdir(origin / "out") if not name.endswith(".tar")] == []


def test_a_large_file_is_flushed_as_itself(mount, origin):
    fs, large = mount(rules=RULES), random_bytes(20 << 20)
    populate(fs, {"out/large": large})
    fs.sync()
    assert (origin / "out/large").read_bytes() == large


def test_a_packed_file_that_is_moved_out_arrives(mount, origin):
    fs = mount(rules=RULES)
    fs.exec("mkdir out; echo x >out/f")
    fs.exec("mv out/f g")
    assert (origin / "g").read_text() == "x\n"


def test_a_refused_pack_keeps_its_files(mount, meter):
    fs = mount(origin=meter, rules=RULES, flush_delay="1h")
    fs.sh("mkdir out; echo x >out/f")
    with meter.refuse("write", "out/*", errno.EDQUOT):
        assert "Disk quota exceeded" in fs.sync(status=1).stderr
        wait_for_contents(meter.directory, {"out": None})
    fs.kill()
    fs.start().sync()
    stagefs("unpack", "--remove", meter.directory)
    assert contents(meter.directory) == {"out": None, "out/f": "x\n"}


def test_unpack_refuses_to_work_inside_a_mount(mount):
    fs = mount(rules=RULES)
    assert "unpack at its origin" in stagefs("unpack", fs.point, status=1).stderr


@pytest.mark.once
@pytest.mark.unsanitized
@pytest.mark.slow
def test_the_example_of_a_data_set(work):
    assert run(SOURCE / "examples/packs/dataset.sh", work / "shared").stdout.splitlines()[-2:] == [
        "samples: 951, held out: 50", "files at the origin: 1"]
